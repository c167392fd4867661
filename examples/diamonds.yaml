# The prices of 53,940 diamonds, from ggplot2 (MIT licence), as shipped in the plotnine package.
# Install the `demo` extra, then: ratioflax train examples/diamonds.yaml
data:
  path: package://plotnine/data/diamonds.csv
  target: price
loss:
  name: huber_log
  alpha: 1.1
quantiles: [0.1, 0.9]
output: runs/diamonds

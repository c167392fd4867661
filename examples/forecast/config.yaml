# Forecasts many hourly series 48 hours ahead. In this directory:
#   python forecaster.py runs/series.npz
#   ratioflax train config.yaml
data:
  source: "forecaster:windows"
  arguments: {path: runs/series.npz}
model: {name: "forecaster:Forecaster"}
objective:
  # Both terms use the model's single output, log(prediction / scale), which needs no centring.
  scaled: {name: mase, link: exp, output_scale: 1}
  symmetric: {name: smape, weight: 40}
metrics: [mase]
optimizer: {name: adamw, learning_rate: 0.003, weight_decay: 0.3}
train: {steps: 7000}
output: runs/forecast

# Learns the map from permeability to pressure in Darcy flow. In this directory:
#   python solver.py runs/fields.npz
#   ratioflax train config.yaml
data: {path: runs/fields.npz, validation: 0.05}
model: {name: "fno:FNO", modes: 8, width: 16}
loss: relative_l2
metrics: [relative_h1]
optimizer: {name: adamw, learning_rate: 0.03, b2: 0.95}
train: {epochs: 15, batch_size: 64}
output: runs/darcy

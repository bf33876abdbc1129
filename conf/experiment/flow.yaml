# @package _global_
# A continuous normalising flow on two noisy rings. The loss is the negative log density.
defaults:
  - override /model: module
  - override /dataset: custom
model:
  _target_: node_cli.experiments.flow.Flow
  hidden: 32
dataset:
  _target_: node_cli.experiments.flow.Rings
  count: 20000
  radii: [0.5, 1.0]
  noise: 0.06
  validation: 0.1
  test: {count: 5000}
solver:
  rtol: 1e-4
  atol: 1e-5
optimizer:
  clip: 1
train:
  batch_size: 128

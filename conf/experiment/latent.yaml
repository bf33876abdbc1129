# @package _global_
# A variational latent ODE with a recurrent encoder, on noisy spirals of both hands.
defaults:
  - override /model: module
  - override /dataset: custom
model:
  _target_: node_cli.experiments.latent.LatentOde
  states: 6
  hidden: 32
  noise: ${dataset.noise}
dataset:
  _target_: node_cli.experiments.latent.Spirals
  count: 4000
  samples: 30
  noise: 0.1
  validation: 0.04
  test: {count: 200}
solver:
  rtol: 1e-4
  atol: 1e-6
optimizer:
  clip: 100
train:
  batch_size: 32

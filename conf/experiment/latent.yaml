# @package _global_
# A variational latent ODE with a recurrent encoder, on noisy spirals of both hands.
defaults:
  - override /model: module
  - override /dataset: custom
model:
  _target_: node_cli.experiments.latent.LatentOde
  states: 4
  hidden: 32
  noise: ${dataset.noise}
dataset:
  _target_: node_cli.experiments.latent.Spirals
  count: 1000
  samples: 30
  noise: 0.1
  validation: 0.1
  test: {count: 200}
solver:
  rtol: 1e-4
  atol: 1e-6
train:
  batch_size: 32

# @package _global_
# No ODE: a network maps pixel positions to colours. dataset.path takes any image.
defaults:
  - override /model: coordinate_mlp
  - override /dataset: image
  - override /loss: norm

train:
  batch_size: 512
  stages:
    - {optimizer: adam, steps: 1500, lr: 0.002, final_lr: 1e-5}

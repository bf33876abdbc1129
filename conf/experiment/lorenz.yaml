# @package _global_
# A black box learns a chaotic field. It is fitted and scored on segments as long as it can predict.
defaults:
  - override /model: mlp
  - override /dataset: lorenz

model:
  hidden: [32]

# @package _global_
# An encoder, an ODE block and a linear head, on three spiral arms that no line separates.
defaults:
  - override /model: module
  - override /dataset: custom
model:
  _target_: node_cli.experiments.classifier.Classifier
  states: 4
  hidden: 32
dataset:
  _target_: node_cli.experiments.classifier.Arms
  count: 3000
  validation: 0.1
  test: {count: 1500}
solver:
  rtol: 1e-4
  atol: 1e-6
train:
  batch_size: 64

# Trains on the CPU, and would fail on a GPU in two places.
#   node-check examples/broken/cpu_tensor.yaml device=cuda
defaults:
  - override /model: custom
  - override /dataset: table

dataset: {path: spring.csv}
model: {_target_: springs.CpuTensor}

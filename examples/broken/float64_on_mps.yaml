# Trains on the CPU and on CUDA, and would fail on MPS.
#   node-check examples/broken/float64_on_mps.yaml device=mps
defaults:
  - override /model: custom
  - override /dataset: table

dataset: {path: spring.csv}
model: {_target_: springs.Float64}

# @package _global_
# Regress the orbit's rates on cos(chi), with no solver.
defaults:
  - override /model: coordinate_mlp
  - override /dataset: orbit_rates

model:
  inputs: [cos(chi)]
  outputs: [chi_rate, phi_rate]
  hidden: [32, 32]
  output: linear

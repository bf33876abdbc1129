# Raises an exception inside the solver.
#   node-train examples/broken/typo.yaml
defaults:
  - override /model: custom
  - override /dataset: table

dataset: {path: spring.csv}
model: {_target_: springs.Typo}

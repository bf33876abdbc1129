# The damping never trains.
#   node-check examples/broken/detached.yaml
defaults:
  - override /model: custom
  - override /dataset: table

dataset: {path: spring.csv}
model: {_target_: springs.Detached}

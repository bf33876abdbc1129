# A hand-written derivative lacks a factor.
#   node-check examples/broken/wrong_backward.yaml
defaults:
  - override /model: custom
  - override /dataset: table

dataset: {path: spring.csv}
model: {_target_: springs.WrongBackward}

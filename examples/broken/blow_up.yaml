# x' = x^2 from 1 is infinite at t = 1, and the data go on to t = 3.
#   node-check examples/broken/blow_up.yaml
defaults:
  - override /model: equations
  - override /dataset: table

dataset: {path: spring.csv}
model:
  states: {x: 1}
  equations: {x: x^2}

defaults:
  - override /model: equations
  - override /dataset: table
dataset:
  path: spring.csv
model:
  states: {x: x0, v: 0}
  parameters:
    k: {init: 1, min: 0}
    c: {init: 1, min: 0}
    x0: {init: 1}
  equations: {x: v, v: -k*x - c*v}

defaults:
  - override /model: equations
  - override /dataset: table
dataset:
  path: spring.csv
model:
  states: {x: x0, v: 0}
  parameters:
    c: {init: 1, min: 0}
    x0: {init: 1}
  networks:
    force: {inputs: [x], hidden: [8], penalty: 1e-5}
  equations: {x: v, v: "force[0] - c*v"}

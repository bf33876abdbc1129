# The energy of the launch is first guessed as zero, where its square root has no slope.
#   node-train examples/broken/zero_speed.yaml
defaults:
  - override /model: equations
  - override /dataset: table

dataset: {path: spring.csv}
model:
  states: {x: 1, v: speed}
  parameters:
    k: {init: 3}
    drag: {init: 0.5}
    energy: {init: 0}
  define:
    speed: sqrt(2*energy)
  equations:
    x: v
    v: -k*x - drag*v

# The spring starts from rest, where the square root of its squared speed has no slope.
#   node-train examples/broken/zero_speed.yaml
defaults:
  - override /model: equations
  - override /dataset: table

dataset: {path: spring.csv}
model:
  states: {x: 1, v: v0}
  parameters:
    k: {init: 3}
    drag: {init: 0.5}
    v0: {init: 0}
  define:
    speed: sqrt(v^2)
  equations:
    x: v
    v: -k*x - drag*speed*v

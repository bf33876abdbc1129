# @package _global_
# Learn a cubic spiral with a small network on the cubed states.
defaults:
  - override /model: equations
  - override /dataset: spiral

model:
  states: {x: null, y: null}
  networks:
    rate: {inputs: [x^3, y^3], hidden: [50], outputs: 2}
  equations:
    x: rate[0]
    y: rate[1]

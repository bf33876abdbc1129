# @package _global_
# A network stands for the reaction, and a stencil for the diffusion. dataset.parameters.points sets the grid.
defaults:
  - override /model: equations
  - override /dataset: fisher_kpp

model:
  states:
    u: {shape: ["${dataset.parameters.points}"], init: null}
  parameters:
    w: {init: [1.1, -2.5, 1.0]}
    D: {init: 6.5, min: 0}
  networks:
    r: {inputs: [u], hidden: [10, 20, 10]}
  equations:
    u: r[0] + D*conv(u, w, periodic)
loss:
  add:
    - sum(w)^2      # Or the stencil could stand in for a linear reaction.
    - (w[1] + 2)^2  # Or D and the stencil could trade any factor.

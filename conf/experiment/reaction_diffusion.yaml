# @package _global_
# Two diffusion constants in a plane, with a network for the unknown reaction at each point.
defaults:
  - override /model: equations
  - override /dataset: reaction_diffusion

model:
  states:
    u: {shape: "${dataset.states.u.shape}", init: null}
    v: {shape: "${dataset.states.v.shape}", init: null}
  parameters:
    Du: {init: 0.1, min: 0}
    Dv: {init: 0.1, min: 0}
  networks:
    r: {inputs: [u, v], hidden: [16], outputs: 2}
  equations:
    u: Du*laplacian(u, periodic) + r[0]
    v: Dv*laplacian(v, periodic) + r[1]

# @package _global_
# Learn general relativity's correction to a Newtonian orbit.
defaults:
  - override /model: equations
  - override /dataset: orbit
  - override /solver: rk4

solver:
  step: 5

model:
  states: {chi: pi, phi: 0}
  parameters:
    p: ${dataset.parameters.p}
    M: ${dataset.parameters.M}
    e: ${dataset.parameters.e}
  networks:
    correction: {inputs: [c], hidden: [32, 32], outputs: 2}
  define:
    c: cos(chi)
    newton: (1 + e*c)^2 / (M * p^1.5)
  equations:
    chi: newton * (1 + correction[0])
    phi: newton * (1 + correction[1])

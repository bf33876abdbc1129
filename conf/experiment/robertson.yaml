# @package _global_
# Stiff kinetics: two rate constants, and a network for the rate law of the third reaction.
defaults:
  - override /model: equations
  - override /dataset: robertson
  - override /solver: stiff

solver:
  atol: 1e-12  # b stays below 4e-5.

model:
  states: {a: 1, b: 0, c: 0}
  parameters:
    k1: {init: 0.1, min: 0}
    k2: {init: 1e7, min: 0}
  networks:
    law: {inputs: [c], hidden: [8], outputs: 1, scale: 30}
  define:
    recovery: (30 + law[0])^2  # A rate cannot be negative. The truth is 1e4*c.
  equations:
    a: -k1*a + b*recovery
    b: k1*a - b*recovery - k2*b^2
    c: k2*b^2

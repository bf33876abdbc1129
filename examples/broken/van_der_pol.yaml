# Stiff, so the explicit solver that it asks for spends its budget of steps. The finding says what to use.
#   node-train examples/broken/van_der_pol.yaml
defaults:
  - override /model: equations
  - override /dataset: scenarios
  - override /loss: objective
  - override /solver: dopri5

dataset: {until: 3000}
loss: {minimize: x^2}
train: {steps: 0}
model:
  states: {x: 2, v: 0}
  parameters:
    mu: {init: 1000}
  equations:
    x: v
    v: mu*(1 - x^2)*v - x

# @package _global_
# Train by the adjoint method, in minibatches, through a kick after every solver step.
defaults:
  - override /model: equations
  - override /dataset: kicks
  - override /solver: rk4
  - override /sensitivity: adjoint
  - override /optimizer: adam

solver:
  step: ${dataset.step}
  # For solver=tsit5: kicks that come much later than the data's would be another model.
  max_step: ${dataset.step}
  rtol: 1e-4
  atol: 1e-6

optimizer:
  lr: 0.02

train:
  batch_size: 2
  steps: 200

model:
  states: {x: null, y: null, z: null}
  networks:
    rate: {inputs: [x, y, z], hidden: [8, 8], outputs: 3, activation: gelu}
  equations:
    x: rate[0]
    y: rate[1]
    z: rate[2]
  events:
    kick: {every_step: true, set: {x: x + c*dt, y: y + c*dt, z: z + c*dt}}

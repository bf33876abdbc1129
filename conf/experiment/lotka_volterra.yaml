# @package _global_
# A network stands for the unknown interactions of predators and prey; node-distill turns it into a formula.
defaults:
  - override /model: equations
  - override /dataset: lotka_volterra

model:
  states: {x: 3.146, y: 1.542}
  parameters:
    alpha: ${dataset.parameters.alpha}
    delta: ${dataset.parameters.delta}
  networks:
    interaction: {inputs: [x, y], hidden: [8, 8], outputs: 2, penalty: 1e-5}
  equations:
    x: alpha*x + interaction[0]
    y: -delta*y + interaction[1]

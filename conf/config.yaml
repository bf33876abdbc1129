# The root config. Keys, types and defaults come from the dataclasses in node_cli/config/schema.py.
defaults:
  - model: mlp
  - dataset: spiral
  - solver: auto
  - sensitivity: backprop
  - device: cpu
  - optimizer: auto
  - loss: mse
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

hydra:
  job:
    name: node-train
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}
  sweep:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}-sweep

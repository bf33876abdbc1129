# MNIST (LeCun, Cortes and Burges), from a folder with its four IDX files, such as torchvision's MNIST/raw.
#   node-train examples/images/mnist.yaml dataset.path=FOLDER
defaults:
  - override /model: module
  - override /dataset: custom
  - override /solver: rk4
model:
  _target_: images.Classifier
  states: 64
  encoder:
    _target_: torch.nn.Sequential
    _args_:
      - {_target_: torch.nn.Conv2d, _args_: [1, 16, 5], stride: 2}
      - {_target_: torch.nn.BatchNorm2d, _args_: [16]}
      - {_target_: torch.nn.ReLU}
      - {_target_: torch.nn.Conv2d, _args_: [16, 32, 4], stride: 2}
      - {_target_: torch.nn.BatchNorm2d, _args_: [32]}
      - {_target_: torch.nn.ReLU}
      - {_target_: torch.nn.Flatten}
      - {_target_: torch.nn.Dropout, p: 0.3}
      - {_target_: torch.nn.Linear, _args_: [800, "${model.states}"]}
dataset:
  _target_: images.mnist
  path: ???
  validation: 0.05
  test: {part: t10k}
solver:
  step: 0.25
dtype: float32
train:
  batch_size: 128
  stages:
    - {optimizer: adamw, steps: 2500, lr: 0.003, final_lr: 0.00003}

# The 1,797 handwritten 8 x 8 digits that come with scikit-learn (Alpaydin and Kaynak, 1998).
#   pip install scikit-learn
#   node-train examples/images/digits.yaml
defaults:
  - override /model: module
  - override /dataset: custom
  - override /solver: rk4
model:
  _target_: images.Classifier
  states: 32
  encoder:
    _target_: torch.nn.Sequential
    _args_:
      - {_target_: torch.nn.Conv2d, _args_: [1, 16, 3]}
      - {_target_: torch.nn.BatchNorm2d, _args_: [16]}
      - {_target_: torch.nn.ReLU}
      - {_target_: torch.nn.Flatten}
      - {_target_: torch.nn.Dropout, p: 0.3}
      - {_target_: torch.nn.Linear, _args_: [576, "${model.states}"]}
dataset:
  _target_: images.digits
  validation: 0.1
  test: 0.2
solver:
  step: 0.25
dtype: float32
train:
  batch_size: 64
  stages:
    - {optimizer: adamw, steps: 1000, lr: 0.003, final_lr: 0.0001}

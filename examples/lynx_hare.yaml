# Predators and prey: the Hudson's Bay Company's pelts of 1900 to 1920, as tabulated by Howard (2009).
# The data is hudson-bay-lynx-hare.csv, in github.com/stan-dev/example-models.
#   node-train examples/lynx_hare.yaml dataset.path=hudson-bay-lynx-hare.csv
defaults:
  - override /model: equations
  - override /dataset: table
  - override /loss: log

dataset:
  time: Year

model:
  states: {Hare: hare0, Lynx: lynx0}
  parameters:
    alpha: {init: 1, min: 0}
    beta: {init: 0.05, min: 0}
    gamma: {init: 1, min: 0}
    delta: {init: 0.05, min: 0}
    hare0: {init: 30, min: 0}
    lynx0: {init: 4, min: 0}
  define:
    meetings: Hare*Lynx
  equations:
    Hare: alpha*Hare - beta*meetings
    Lynx: delta*meetings - gamma*Lynx

# The thermal isomerisation of alpha-pinene, measured by Fuguitt and Hawkins (Box et al., 1973).
# The table is in the COPS collection, github.com/MadNLP/COPSBenchmark.jl: save it with columns t, y1, ..., y5.
#   node-train examples/alpha_pinene.yaml dataset.path=alpha_pinene.csv
defaults:
  - override /model: equations
  - override /dataset: table

dataset:
  start: 0  # The first row comes later.

loss:
  scale: none

model:
  states: {pinene: 100, dipentene: 0, ocimene: 0, pyronene: 0, dimer: 0}
  parameters:
    k1: {init: 1e-4, min: 0}
    k2: {init: 1e-4, min: 0}
    k3: {init: 1e-4, min: 0}
    k4: {init: 1e-4, min: 0}
    k5: {init: 1e-4, min: 0}
  define:
    pairing: k4*ocimene - k5*dimer
  equations:
    pinene: -k1*pinene - k2*pinene
    dipentene: k1*pinene
    ocimene: k2*pinene - k3*ocimene - pairing
    pyronene: k3*ocimene
    dimer: pairing
  observe: {y1: pinene, y2: dipentene, y3: ocimene, y4: pyronene, y5: dimer}

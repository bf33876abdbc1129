# An oral dose of theophylline in twelve subjects, measured by Robert Upton. Each has their own parameters.
# The data is Theoph.csv, in github.com/vincentarelbundock/Rdatasets.
#   node-train examples/theophylline.yaml dataset.path=Theoph.csv
defaults:
  - override /model: equations
  - override /dataset: table

dataset:
  time: Time
  trajectory: Subject
  covariates: [Dose]

model:
  states: {gut: Dose, body: 0}
  parameters:  # Logarithms of elimination, absorption and clearance.
    lKe: {init: -2.5, per_trajectory: true}
    lKa: {init: 0.5, per_trajectory: true}
    lCl: {init: -3, per_trajectory: true}
  define:
    uptake: exp(lKa)*gut
    volume: exp(lCl - lKe)
  equations:
    gut: -uptake
    body: uptake - exp(lKe)*body
  observe:
    conc: body/volume

# Repeated doses of phenobarbital in 59 infants (Grasela and Donn, 1985), pooled.
# The data is Phenobarb.csv, in github.com/vincentarelbundock/Rdatasets.
#   node-train examples/phenobarbital.yaml dataset.path=Phenobarb.csv
defaults:
  - override /model: equations
  - override /dataset: table

dataset:
  time: time
  trajectory: Subject
  covariates: [Wt]

loss:
  scale: none

model:
  states: {amount: 0}
  parameters:  # For each kilogram.
    clearance: {init: 0.01, min: 0}
    volume: {init: 2, min: 0}
  equations:
    amount: -clearance/volume * amount
  observe:
    conc: amount / (volume*Wt)
  events:
    bolus: {rows: dose, set: {amount: amount + dose}}

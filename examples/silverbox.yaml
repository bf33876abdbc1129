# The Silverbox (Wigren and Schoukens, 2013), an electronic Duffing oscillator. V1 drives it and V2 is measured.
# The data is SNLS80mV.csv, in github.com/biaslab/nsi-silverbox.
#   node-train examples/silverbox.yaml dataset.path=SNLS80mV.csv
defaults:
  - override /model: equations
  - override /dataset: table
  - override /solver: rk4

dataset:
  dt: 0.0016384  # 610.35 Hz
  columns: {u: V1, y: V2}
  inputs: [u]
  hold: cubic
  rows: [40650, 105712]
  skip: 50
  test: {rows: [100, 40575], skip: 50}

solver:
  step: 0.00042  # Four steps a sample.

model:
  states: {y: null, v: 0}
  parameters:
    frequency: {init: 300, min: 0}
    damping: {init: 50, min: 0}
    cubic: {init: 0}
    gain: {init: 1}
    offset: {init: 0}
  equations:
    y: v
    v: frequency^2 * (gain*u + offset - y - cubic*y^3) - damping*v

# FitzHugh-Nagumo kinetics on a periodic square of unit spacing, from noise.
kind: simulated
parameters: {side: 32, Du: 0.5, Dv: 1}
states:
  u: {shape: ["${dataset.parameters.side}", "${dataset.parameters.side}"], init: 0, noise: 1}
  v: {shape: ["${dataset.parameters.side}", "${dataset.parameters.side}"], init: 0, noise: 1}
equations:
  u: Du*laplacian(u, periodic) + u - u^3 - v
  v: Dv*laplacian(v, periodic) + 0.3*(u - v)
until: 2
samples: 11

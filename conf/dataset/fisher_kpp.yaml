# A population that diffuses and grows on a ring, from a bump (after Rackauckas et al., 2020).
kind: simulated
parameters: {points: 26, D: 6.25}
states:
  u:
    shape: ["${dataset.parameters.points}"]
    init: (tanh((x - 0.35)/0.03) - tanh((x - 0.65)/0.03))/2
define:
  x: linspace(0, 1, points)
equations:
  u: D*laplacian(u, periodic) + u*(1 - u)
until: 5
samples: 11

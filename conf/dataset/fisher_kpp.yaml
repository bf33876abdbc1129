# A population that diffuses and grows on a ring, from a bump (after Rackauckas et al., 2020).
kind: simulated
parameters: {points: 26, D: 6.25}
states:
  u:
    shape: ["${dataset.parameters.points}"]
    init: (tanh((x - 0.35)/width) - tanh((x - 0.65)/width))/2
define:
  x: linspace(0, 1, points)
  width: 0.75/(points - 1)  # On a wide front, a reaction could stand in for the diffusion.
equations:
  u: D*laplacian(u, periodic) + u*(1 - u)
until: 5
samples: 11

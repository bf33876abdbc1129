# Robertson's (1966) stiff chemical kinetics, sampled over six decades of time.
kind: simulated
stiff: true
states: {a: 1, b: 0, c: 0}
parameters: {k1: 0.04, k2: 3e7, k3: 1e4}
equations:
  a: -k1*a + k3*b*c
  b: k1*a - k3*b*c - k2*b^2
  c: k2*b^2
times: [0, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000]

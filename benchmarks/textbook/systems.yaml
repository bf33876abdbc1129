# The gauntlet's systems, in natural units. In each family they come in pairs of a kind: the first of a pair
# is for tuning and the second is held out.
#
# A quantity is "VALUE DIMENSION". T is time, any other letter is a unit of that system's own, and 1 is none.
# Values joined by | give a trajectory each.
#
#   states     initial values: numbers, or the name of a parameter
#   fit        the true values of the trained parameters; `max` bounds some of them
#   known      constants
#   measure    the states that are measured (by default all), or `observe`: column: expression
#   until      the last sample's time; `samples` are evenly spaced, or geometrically from `first`
#   breaks     the times at which the equations jump, for SciPy
#   box        for a black-box fit too: the range of each state's start, and `box_until`

growth:
  logistic:
    states: {N: N0 X}
    fit: {r: 0.5 1/T, K: 100 X, N0: 4 X}
    equations: {N: r*N*(1 - N/K)}
    until: 16
    box: {N: [3, 60]}
  gompertz:
    states: {V: V0 X}
    fit: {a: 0.2 1/T, K: 2500 X, V0: 200 X}
    equations: {V: a*V*log(K/V)}
    until: 25
    box: {V: [50, 1500]}
  richards:
    states: {N: 2|30|160 X}
    fit: {r: 0.4 1/T, K: 100 X, theta: 2 1}
    equations: {N: r*N*(1 - (N/K)^theta)}
    until: 18
    samples: 25
    box: {N: [2, 60]}
  von_bertalanffy:
    states: {W: 1 X}
    fit: {a: 1.5 X^(1/3)/T, b: 0.3 1/T}
    equations: {W: a*W^(2/3) - b*W}
    until: 45
    box: {W: [1, 60]}
  monod_batch:
    states: {B: 0.2 X, S: 4|10 C}
    fit: {mu: 0.6 1/T, Ks: 2 C, Y: 0.5 X/C}
    equations: {B: mu*S/(Ks + S)*B, S: -mu*S/(Ks + S)*B/Y}
    until: 11
    samples: 30
    box: {B: [0.1, 0.8], S: [4, 10]}
  chemostat:
    states: {B: 0.3 X, S: 1|10 C}
    fit: {mu: 0.8 1/T, Ks: 2.5 C, Y: 0.45 X/C}
    known: {D: 0.3 1/T, Sin: 10 C}
    equations: {B: (mu*S/(Ks + S) - D)*B, S: D*(Sin - S) - mu*S/(Ks + S)*B/Y}
    until: 20
    samples: 30
    box: {B: [0.2, 3], S: [1, 10]}
  spruce_budworm:
    states: {N: 0.2|1.6|2.6|12 X}
    fit: {r: 0.5 1/T, K: 10 X, b: 1 X/T, A: 1 X}
    equations: {N: r*N*(1 - N/K) - b*N^2/(A^2 + N^2)}
    until: 25
    samples: 25
    box: {N: [2.6, 13]}
  competition:
    states: {x: 5|60 X, y: 20|3 Y}
    fit: {r1: 0.8 1/T, r2: 0.55 1/T, K1: 100 X, K2: 70 Y, a12: 0.9 X/Y, a21: 0.4 Y/X}
    equations: {x: r1*x*(1 - (x + a12*y)/K1), y: r2*y*(1 - (y + a21*x)/K2)}
    until: 25
    samples: 30
    box: {x: [3, 60], y: [3, 40]}

kinetics:
  consecutive_reactions:
    states: {A: 1 C, B: 0 C}
    fit: {k1: 0.7 1/T, k2: 0.2 1/T}
    equations: {A: -k1*A, B: k1*A - k2*B}
    measure: [B]
    until: 15
    box: {A: [0.5, 1.5], B: [0, 0.5]}
  dimerisation:
    states: {A: 0.5|2 C, B: 0 C}
    fit: {kf: 0.6 1/(C*T), kr: 0.15 1/T, eps: 3 S/C}
    equations: {A: -2*kf*A^2 + 2*kr*B, B: kf*A^2 - kr*B}
    observe: {absorbance: eps*B}
    until: 5
    samples: 30
    box: {A: [0.5, 2], B: [0, 0.5]}
  substrate_inhibition:
    states: {S: 2|6|12|20 C}
    fit: {Vmax: 2.5 C/T, Km: 2 C, Ki: 12 C}
    equations: {S: -Vmax*S/(Km + S + S^2/Ki)}
    until: 20
    samples: 100
    box: {S: [10, 22]}
  michaelis_menten:
    states: {S: 2|5|10 C, P: 0 C}
    fit: {Vmax: 1.2 C/T, Km: 2.5 C}
    equations: {S: -Vmax*S/(Km + S), P: Vmax*S/(Km + S)}
    measure: [P]
    until: 16
    samples: 20
    box: {S: [4, 12], P: [0, 2]}
  robertson:
    states: {A: 1 C, B: 0 C, C: 0 C}
    fit: {k1: 0.04 1/T, k2: 3e7 1/(C*T), k3: 1e4 1/(C*T)}
    equations: {A: -k1*A + k3*B*C, B: k1*A - k2*B^2 - k3*B*C, C: k2*B^2}
    first: 1e-4
    until: 1e4
    stiff: true
  enzyme_mechanism:
    states: {S: 10 C, ES: 0 C, P: 0 C}
    fit: {kon: 2000 1/(C*T), koff: 8000 1/T, kcat: 1.5 1/T}
    known: {E0: 0.1 C}
    equations: {S: -kon*(E0 - ES)*S + koff*ES, ES: kon*(E0 - ES)*S - (koff + kcat)*ES, P: kcat*ES}
    measure: [ES, P]
    first: 3e-6
    until: 200
    samples: 60
    stiff: true
  toggle_switch:
    states: {u: 0.2|2.5|4 U, v: 1|1.5|5 V}
    fit: {a1: 4 U/T, a2: 3.5 V/T, d: 1 1/T, n: 2.5 1}
    known: {Ku: 1 U, Kv: 1 V}
    equations: {u: a1/(1 + (v/Kv)^n) - d*u, v: a2/(1 + (u/Ku)^n) - d*v}
    until: 7
    samples: 25
    box: {u: [2, 5], v: [0.2, 1.8]}
  autorepression:
    states: {m: 0 M, p: 0|4 P}
    fit: {a: 3 M/T, dm: 0.6 1/T, b: 0.8 P/(M*T), dp: 0.4 1/T, n: 3 1}
    known: {K: 1.5 P}
    equations: {m: a/(1 + (p/K)^n) - dm*m, p: b*m - dp*p}
    until: 12
    samples: 30
    box: {m: [0, 3], p: [0.1, 4]}

oscillators:
  damped_spring:
    states: {x: x0 X, v: 0 X/T}
    fit: {k: 4 1/T^2, c: 0.3 1/T, x0: 1.5 X}
    equations: {x: v, v: -k*x - c*v}
    measure: [x]
    until: 15
    samples: 80
    box: {x: [-2, 2], v: [-3, 3]}
    box_until: 10
  pendulum:
    states: {angle: angle0 X, w: 0 X/T}
    fit: {g: 6 X/T^2, c: 0.25 1/T, angle0: 2 X}
    max: {angle0: 3.1}
    known: {radian: 1 X}
    equations: {angle: w, w: -g*sin(angle/radian) - c*w}
    measure: [angle]
    until: 13
    samples: 80
    box: {angle: [-2, 2], w: [-2, 2]}
    box_until: 9
  rosenzweig_macarthur:
    states: {x: 3 X, y: 1 Y}
    fit: {r: 1 1/T, K: 6 X, a: 1.5 X/(Y*T), h: 2 X, b: 0.9 1/T, m: 0.4 1/T}
    equations: {x: r*x*(1 - x/K) - a*x*y/(h + x), y: b*x*y/(h + x) - m*y}
    until: 45
    samples: 80
    box: {x: [1, 4], y: [0.8, 2.5]}
    box_until: 30
  lotka_volterra:
    states: {x: x0 X, y: y0 Y}
    fit: {a: 0.55 1/T, b: 0.028 1/(Y*T), c: 0.8 1/T, d: 0.024 1/(X*T), x0: 34 X, y0: 6 Y}
    equations: {x: a*x - b*x*y, y: d*x*y - c*y}
    until: 30
    samples: 60
    box: {x: [15, 50], y: [6, 20]}
    box_until: 20
  van_der_pol:
    states: {x: 0.5 X, v: 0 X/T}
    fit: {mu: 1.5 1/T, A: 1 X, k: 1 1/T^2}
    equations: {x: v, v: mu*(1 - (x/A)^2)*v - k*x}
    measure: [x]
    until: 25
    samples: 100
    box: {x: [-2, 2], v: [-2, 2]}
    box_until: 14
  fitzhugh_nagumo:
    states: {V: -1 X, R: 1 Y}
    fit: {c: 3 1/T, g: 3 X/(Y*T), e: 0.33 Y/(X*T), a: 0.067 Y/T, b: 0.067 1/T}
    known: {A: 1 X}
    equations: {V: c*V*(1 - (V/A)^2/3) + g*R, R: a - e*V - b*R}
    until: 20
    samples: 100
    box: {V: [-2, 2], R: [-1, 1]}
    box_until: 14
  selkov:
    states: {x: 1 X, y: 1 X}
    fit: {k: 1 1/T, a: 0.08 1/T, b: 0.6 X/T, c: 1 1/(X^2*T)}
    equations: {x: -k*x + a*y + c*x^2*y, y: b - a*y - c*x^2*y}
    until: 35
    samples: 80
    box: {x: [0.3, 1.2], y: [0.6, 2]}
    box_until: 22
  brusselator:
    states: {x: 1 X, y: 1 X}
    fit: {a: 1 X/T, b: 2.6 1/T, c: 1 1/(X^2*T), k: 1 1/T}
    equations: {x: a - (b + k)*x + c*x^2*y, y: b*x - c*x^2*y}
    until: 24
    samples: 80
    box: {x: [0.5, 2], y: [1, 3.5]}
    box_until: 14
  forced_rlc:
    states: {q: 0 Q, i: 0 Q/T}
    fit: {L: 0.5 V*T^2/Q, R: 0.4 V*T/Q, Cap: 0.2 Q/V}
    known: {E: 5 V, w: 2 1/T}
    equations: {q: i, i: (E*sin(w*t) - R*i - q/Cap)/L}
    measure: [i]
    until: 15
    samples: 90
  forced_duffing:
    states: {x: 1.5 X, v: 0 X/T}
    fit: {c: 0.3 1/T, k: 1 1/T^2, b: 0.5 1/(X^2*T^2), F: 0.8 X/T^2}
    known: {w: 0.7 1/T}
    equations: {x: v, v: F*cos(w*t) - c*v - k*x - b*x^3}
    measure: [x]
    until: 28
    samples: 90
  bouncing_ball:
    states: {h: 10 X, v: 0 X/T}
    fit: {g: 9.81 X/T^2, e: 0.85 1}
    max: {e: 1}
    equations: {h: v, v: -g}
    events: {bounce: {when: h, direction: down, set: {v: -e*v}}}
    measure: [h]
    until: 7
    samples: 70
  thermostat:
    states: {room: 15 K, heating: 1 1}
    fit: {power: 5 K/T, loss: 0.2 1/T}
    known: {outside: 8 K, low: 18 K, high: 22 K}
    equations: {room: power*heating - loss*(room - outside), heating: 0}
    events:
      warm: {when: room - high, direction: up, set: {heating: 0}}
      cool: {when: room - low, direction: down, set: {heating: 1}}
    measure: [room]
    until: 12
    samples: 70

epidemics:
  sir:
    states: {S: 762 N, I: I0 N}
    fit: {b: 0.0022 1/(N*T), g: 0.45 1/T, I0: 2 N}
    equations: {S: -b*S*I, I: b*S*I - g*I}
    measure: [I]
    until: 15
    box: {S: [500, 900], I: [2, 40]}
  seir:
    states: {S: 9900 N, E: 0 N, I: 100 N}
    fit: {b: 9e-5 1/(N*T), s: 0.3 1/T, g: 0.2 1/T}
    equations: {S: -b*S*I, E: b*S*I - s*E, I: s*E - g*I}
    observe: {incidence: s*E, prevalence: I}
    until: 50
    box: {S: [7000, 10000], E: [0, 300], I: [50, 400]}
  ross_macdonald:
    states: {H: 10 N, M: 0 M}
    fit: {a: 6e-5 1/(M*T), r: 0.05 1/T, b: 1e-4 1/(N*T), mu: 0.12 1/T}
    known: {humans: 1000 N, mosquitoes: 5000 M}
    equations: {H: a*M*(humans - H) - r*H, M: b*H*(mosquitoes - M) - mu*M}
    until: 100
    samples: 60
    box: {H: [10, 500], M: [0, 2500]}
  sirs:
    states: {S: 990 N, I: 10 N}
    fit: {b: 6e-4 1/(N*T), g: 0.2 1/T, w: 0.025 1/T}
    known: {total: 1000 N}
    equations: {S: w*(total - S - I) - b*S*I, I: b*S*I - g*I}
    measure: [I]
    until: 100
    samples: 60
    box: {S: [500, 900], I: [5, 100]}
    box_until: 70
  lockdown:
    states: {S: 99900 N, I: 100 N}
    fit: {b1: 4e-6 1/(N*T), b2: 1e-6 1/(N*T), onset: 17.3 T}
    max: {onset: 60}
    known: {g: 0.15 1/T}
    define: {b: "where(t < onset, b1, b2)"}
    equations: {S: -b*S*I, I: b*S*I - g*I}
    breaks: [onset]
    measure: [I]
    until: 60
    samples: 60
  vaccination:
    states: {S: 99500 N, I: 500 N}
    fit: {b: 3e-6 1/(N*T), g: 0.12 1/T, v: 0.08 1/T, onset: 14.6 T}
    max: {onset: 70}
    equations: {S: -b*S*I - v*S*(t > onset), I: b*S*I - g*I}
    breaks: [onset]
    until: 70
    samples: 60
  sird:
    states: {S: 4950 N, I: 50 N, D: 0 N}
    fit: {b: 8e-5 1/(N*T), g: 0.12 1/T, mu: 0.02 1/T}
    equations: {S: -b*S*I, I: b*S*I - (g + mu)*I, D: mu*I}
    measure: [I, D]
    until: 50
    box: {S: [3500, 5000], I: [30, 300], D: [0, 100]}
  viral_dynamics:
    states: {cells: 4e8 N, infected: 0 N, virus: 2e4 V}
    fit: {b: 3e-6 1/(V*T), d: 1 1/T, p: 0.025 V/(N*T), c: 3 1/T}
    equations: {cells: -b*cells*virus, infected: b*cells*virus - d*infected, virus: p*infected - c*virus}
    measure: [infected, virus]
    until: 6
    samples: 50
    box: {cells: [2.5e+8, 4.0e+8], infected: [0, 2.0e+7], virus: [2.0e+4, 2.0e+5]}

dosing:
  oral_dose:
    states: {gut: 320 M, body: 0 M}
    fit: {ka: 1.5 1/T, CL: 2.8 L/T, V: 32 L}
    equations: {gut: -ka*gut, body: ka*gut - CL/V*body}
    observe: {conc: body/V}
    first: 0.1
    until: 30
    samples: 25
    box: {gut: [150, 400], body: [0, 100]}
    box_until: 10
  two_compartments:
    states: {central: 100 M, tissue: 0 M}
    fit: {k10: 0.3 1/T, k12: 0.8 1/T, k21: 0.35 1/T, V: 12 L}
    equations: {central: -(k10 + k12)*central + k21*tissue, tissue: k12*central - k21*tissue}
    observe: {conc: central/V}
    first: 0.05
    until: 24
    box: {central: [50, 150], tissue: [0, 40]}
    box_until: 12
  infusion:
    states: {body: 0 M}
    fit: {duration: 3.4 T, k: 0.2 1/T, V: 10 L}
    max: {duration: 20}
    known: {dose: 100 M}
    equations: {body: "where(t < duration, dose/duration, 0) - k*body"}
    breaks: [duration]
    observe: {conc: body/V}
    until: 20
  lagged_absorption:
    states: {gut: 200 M, body: 0 M}
    fit: {lag: 1.3 T, ka: 0.9 1/T, k: 0.15 1/T, V: 20 L}
    max: {lag: 20}
    define: {uptake: "where(t > lag, ka*gut, 0)"}
    equations: {gut: -uptake, body: uptake - k*body}
    breaks: [lag]
    observe: {conc: body/V}
    until: 20
    samples: 60
  saturable_elimination:
    states: {body: 300 M}
    fit: {Vmax: 45 M/T, Km: 4 M/L, V: 35 L}
    known: {dose: 300 M, interval: 8.1 T}
    equations: {body: -Vmax*body/(Km*V + body)}
    events: {doses: {at: [interval, 2*interval, 3*interval], set: {body: body + dose}}}
    observe: {conc: body/V}
    until: 50
    samples: 60
  repeated_infusions:
    states: {body: 0 M}
    fit: {CL: 4 L/T, V: 25 L}
    known: {rate: 500 M/T, interval: 12 T, duration: 0.5 T}
    equations: {body: "rate*(t - interval*floor(t/interval) < duration) - CL/V*body"}
    breaks: [duration, interval, interval + duration, 2*interval, 2*interval + duration]
    observe: {conc: body/V}
    until: 35
  indirect_response:
    states: {drug: 20|100 C, response: 50 R}
    fit: {k: 0.3 1/T, kin: 20 R/T, kout: 0.4 1/T, IC50: 10 C}
    equations: {drug: -k*drug, response: kin*IC50/(IC50 + drug) - kout*response}
    until: 24
    samples: 30
    box: {drug: [20, 100], response: [30, 60]}
  effect_compartment:
    states: {plasma: 10|40 C, site: 0 C}
    fit: {k: 0.35 1/T, ke0: 0.6 1/T, Emax: 80 R, EC50: 6 C}
    equations: {plasma: -k*plasma, site: ke0*(plasma - site)}
    observe: {conc: plasma, effect: Emax*site/(EC50 + site)}
    until: 16
    samples: 30
    box: {plasma: [10, 40], site: [0, 10]}

tanks:
  draining_tank:
    states: {h: h0 X}
    fit: {k: 0.11 X^0.5/T, h0: 2 X}
    equations: {h: -k*sqrt(h)}
    until: 30
    box: {h: [1.3, 3]}
    box_until: 20
  filling_tank:
    states: {h: 0 X}
    fit: {q: 1.2 X/T, k: 0.45 X^0.5/T}
    equations: {h: q - k*sqrt(h)}
    until: 40
    box: {h: [0.2, 12]}
  cascaded_tanks:
    states: {upper: 0 X, lower: 0 X}
    fit: {k1: 0.4 X^0.5/T, k2: 0.25 X^0.5/T}
    known: {q: 0.8 X/T, shutoff: 15.2 T}
    equations: {upper: "where(t < shutoff, q, 0) - k1*sqrt(upper)", lower: k1*sqrt(upper) - k2*sqrt(lower)}
    breaks: [shutoff]
    measure: [lower]
    until: 36
  flushed_tanks:
    states: {first: 0 C, second: 0 C}
    fit: {k1: 0.5 1/T, k2: 0.15 1/T, feed: 40 C}
    known: {opens: 10.1 T, closes: 10.9 T}
    equations: {first: k1*(feed*(opens < t < closes) - first), second: k2*(first - second)}
    breaks: [opens, closes]
    until: 40
    samples: 60
  exothermic_tank:
    states: {A: 0.2|2 C, temperature: 300 K}
    fit: {k: 0.4 1/T, E: 4000 K, heat: 30 K/C}
    known: {D: 0.5 1/T, feed: 2 C, inlet: 300 K}
    define: {rate: k*exp(E/inlet - E/temperature)*A}
    equations: {A: D*(feed - A) - rate, temperature: D*(inlet - temperature) + heat*rate}
    until: 10
    box: {A: [0.2, 2], temperature: [295, 320]}
  interacting_tanks:
    states: {first: 0.2|9 X, second: 0.2 X}
    fit: {q: 0.9 X/T, k1: 0.5 1/T, k2: 0.55 X^0.5/T}
    equations: {first: q - k1*(first - second), second: k1*(first - second) - k2*sqrt(second)}
    until: 30
    box: {first: [0.5, 9], second: [0.2, 6]}

chaos:
  lorenz:
    states: {x: -8 X, y: 7 X, z: 27 Z}
    fit: {sigma: 10 1/T, rho: 28 1/T, beta: 2.6667 1/T}
    known: {one: 1 1/T, a: 1 1/(Z*T), b: 1 Z/(X^2*T)}
    equations: {x: sigma*(y - x), y: rho*x - one*y - a*x*z, z: b*x*y - beta*z}
    until: 6
    samples: 150
    box: {x: [-12, 12], y: [-12, 12], z: [15, 35]}
    box_until: 1.5
  roessler:
    states: {x: 1 X, y: -6 X, z: 0.1 Z}
    fit: {a: 0.2 1/T, b: 0.2 Z/T, c: 5.7 1/T}
    known: {w: 1 1/T, g: 1 X/(Z*T), e: 1 1/(X*T)}
    equations: {x: -w*y - g*z, y: w*x + a*y, z: b + z*(e*x - c)}
    until: 35
    samples: 140
    box: {x: [-7, -2], y: [-6, 2], z: [0.02, 0.2]}
    box_until: 11
  rikitake:
    states: {x: 1 X, y: -0.5 X, z: 3 1/T}
    fit: {mu: 2 1/T, a: 5 1/T, b: 1 1/(X^2*T^2)}
    known: {drive: 1 1/T^2}
    equations: {x: -mu*x + z*y, y: -mu*y + (z - a)*x, z: drive - b*x*y}
    until: 22
    samples: 120
    box: {x: [1, 3], y: [0.1, 1], z: [4.5, 6]}
    box_until: 6
  chua:
    states: {x: 0.7 X, y: 0 X, z: 0 Z}
    fit: {alpha: 15.6 1/T, beta: 28 Z/(X*T), m: 0.43 1}
    known: {one: 1 1/T, g: 1 X/(Z*T), E: 1 X, leak: 0.286 1}
    equations:
      x: alpha*(y - leak*x + m*(abs(x + E) - abs(x - E))/2)
      y: one*(x - y) + g*z
      z: -beta*y
    until: 8
    samples: 120
    box: {x: [0.7, 1.8], y: [-0.2, 0.2], z: [-2, -0.7]}
    box_until: 3

# A network for the energy, whose gradient gives the field.
kind: hamiltonian

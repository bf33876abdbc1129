# An expression of the final state and time, with no data.
name: objective

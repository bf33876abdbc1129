# Plain regression from coordinates to values, with no solver.
kind: coordinate_mlp

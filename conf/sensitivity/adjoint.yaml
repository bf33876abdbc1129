# The continuous adjoint, solved backward.
name: adjoint

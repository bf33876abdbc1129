# The continuous adjoint on the forward solution's interpolant.
name: interpolating

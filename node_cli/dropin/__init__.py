"""torchdiffeq's functions on the compiled solver. See docs/odeint.md and docs/architecture.md."""

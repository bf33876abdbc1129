"""torchdiffeq's functions on the compiled solver. docs/odeint.md says what they do, and architecture.md how."""

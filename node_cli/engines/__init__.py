"""The native, torch and torchdiffeq engines."""

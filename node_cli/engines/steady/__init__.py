"""Steady states, found and differentiated by ordinary solves on any engine. See docs/numerics.md."""

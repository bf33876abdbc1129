"""Hydra composition, and the root schema made of each part's own."""

"""Train neural ODEs and part-physics, part-network models."""

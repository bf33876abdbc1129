"""Equations, networks and users' modules, all ending as plain torch modules."""

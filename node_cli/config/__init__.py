"""Hydra composition, and the root schema, which joins the config dataclasses of the other packages."""

"""From networks to formulas."""

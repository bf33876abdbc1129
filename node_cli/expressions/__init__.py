"""The language of equations: parsed, never passed to eval."""

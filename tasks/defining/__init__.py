"""Tasks and mixtures as users define them, and their registry."""

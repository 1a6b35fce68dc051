"""Which positions form each step, and how a saved state finds its step again."""

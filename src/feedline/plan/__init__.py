"""Index arithmetic: NumPy in, NumPy out. The orders that it gives are a stored format."""

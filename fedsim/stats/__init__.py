"""Statistics in NumPy alone."""

"""Least squares with a NumPyClient and a legacy strategy."""

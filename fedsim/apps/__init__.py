"""Unchanged Flower apps, run in this process."""

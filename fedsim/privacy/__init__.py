"""Differential privacy: one frozen plan, and the guards that carry it out."""

"""Methods that give each client a model of its own, and their baselines."""

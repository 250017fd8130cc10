"""The client halves of the personalised methods, and of their baselines."""

"""`fedsim audit`: an attack on the real code, for a lower bound on ε."""

"""A running mean, with state on the nodes, a mod, and a node that fails."""

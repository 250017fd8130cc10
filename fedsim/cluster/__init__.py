"""A real federation: its keys, its server, and the node that each site runs."""

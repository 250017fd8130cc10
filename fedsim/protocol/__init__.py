"""What travels between the server and the nodes, and what a node remembers of it."""

"""The one door for all that leaves a client: its stages on each node, and on the server."""

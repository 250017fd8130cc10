"""The one door for all that leaves a client: a sender on each node, and the server's aggregator."""

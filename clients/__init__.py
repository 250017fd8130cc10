"""The client halves of the methods: Flower NumPyClients."""

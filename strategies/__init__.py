"""The server halves of the methods: Flower strategies."""

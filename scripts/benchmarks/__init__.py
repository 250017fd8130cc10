"""The code behind scripts/benchmark."""

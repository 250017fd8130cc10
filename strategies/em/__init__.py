"""Federated EM, which finds groups of clients that share a regression."""

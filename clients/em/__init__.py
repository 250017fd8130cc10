"""The E-steps of federated EM."""

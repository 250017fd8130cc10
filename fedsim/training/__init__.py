"""How a cohort of clients trains a model at once."""

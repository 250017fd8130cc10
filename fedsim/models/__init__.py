"""Models, and how a cohort of clients trains them at once."""

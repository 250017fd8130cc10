"""Statistical models that equal the pooled fit, and the cohort's table."""

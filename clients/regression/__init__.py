"""The sums that statistical models and the cohort's table need."""

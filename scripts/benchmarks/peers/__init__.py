"""What fedsim is measured against. None of these uses its training code."""

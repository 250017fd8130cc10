"""One offline page for some runs."""

"""Several methods, settings and seeds on the same splits."""

"""The parts of a table that a site publishes: its columns, its rare cells, and their blanking."""

"""One module for each table. Its `measure` gives the Markdown."""

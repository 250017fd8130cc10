"""One reader a kind of file. Each gives a Source."""

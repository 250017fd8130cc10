"""All scores: how clients measure their rows, and how the measures are pooled and compared."""

"""From a user's words to checked objects."""

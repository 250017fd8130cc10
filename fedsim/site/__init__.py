"""All that decides what leaves a site, and so all that its operator must trust."""

"""From files to the rows that each client holds."""

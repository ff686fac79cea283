"""How infinitely wide networks train."""

"""Records the eager stage."""

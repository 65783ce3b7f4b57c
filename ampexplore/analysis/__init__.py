"""What can be worked out from the plain data alone."""

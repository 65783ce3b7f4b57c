"""A step of a real training loop, whose effects stand."""

"""A step of the user's code that can be run and undone."""

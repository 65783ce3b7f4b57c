"""Torch's private API, and the points at which we hook into it."""

"""Compares two runs value by value, from their sketches."""

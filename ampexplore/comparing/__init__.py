"""Runs two programs for a comparison of their values."""

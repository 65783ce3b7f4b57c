"""Fixes as diffs of the user's own source, each of which has been run."""

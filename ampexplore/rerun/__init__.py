"""Runs a program again under a precision plan."""

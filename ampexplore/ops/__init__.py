"""Checks one op against its reference under many conditions. `checking.py` has the order of the work."""

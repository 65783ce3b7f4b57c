"""Emulates float8 and the block-scaled formats on an unchanged model, and plans which layers can take them."""

"""Watches autocast at work, and imitates that of other devices."""

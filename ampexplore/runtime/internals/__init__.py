"""Torch's private API, and the points at which we hook into it. No other folder uses a private name of torch's.

Each file gives the names of one subject. A part that torch lacks must cost only the feature that needs it, so a name
is given in one of two ways: as a function that looks it up on each call, or as an alias made by `lookup.private`,
which adds nothing to a call. Only what every recording needs is imported outright.
"""

"""What every run of the user's code rests on: torch's internals, devices, autocast, and undoing a step."""

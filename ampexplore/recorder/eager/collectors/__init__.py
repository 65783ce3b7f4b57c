"""Each file collects one kind of fact beside the recorder."""

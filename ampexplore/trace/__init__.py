"""All that runs the user's code or touches torch's internals."""

"""The exceptions that users may catch."""


class StaleCapture(RuntimeError):
    """The weights or inputs have changed since the capture, so running the code again would mislead."""

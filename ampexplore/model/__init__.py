"""Plain data: what a capture holds. Nothing here imports torch."""

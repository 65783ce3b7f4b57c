"""From a tensor to a few numbers about it."""

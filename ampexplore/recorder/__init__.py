"""Records the stages of a capture: eager, those of torch.compile, and decompositions."""

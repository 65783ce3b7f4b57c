"""Captures the stages of torch.compile."""

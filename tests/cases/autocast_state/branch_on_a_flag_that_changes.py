"""A checkpointed block recomputes with autocast off, because a flag has changed."""
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

CHECK = "recompute-differs"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    fc, flags = nn.Linear(4, 4), {}
    def block(x):
        with torch.autocast("cpu", enabled=flags["mixed"]):  # culprit
            return fc(x).tanh()  # culprit
    def run(x):
        flags["mixed"] = True
        y = checkpoint(block, x, use_reentrant=False)  # culprit
        flags["mixed"] = fixed
        return y
    return run, (torch.randn(3, 4, requires_grad=True),)

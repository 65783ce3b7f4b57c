"""A tensor hook runs without autocast, and multiplies a half gradient by a float32 matrix."""
import torch
from torch import nn

CHECK = "dtype-mismatch"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    fc, projection = nn.Linear(4, 4), torch.randn(4, 4)
    def run(x):
        h = fc(x)
        h.register_hook(lambda g: g @ (projection.to(g.dtype) if fixed else projection))  # culprit
        return h.tanh()
    return run, (torch.randn(3, 4),)

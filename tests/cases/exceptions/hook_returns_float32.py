"""A tensor hook returns float32 for a bfloat16 gradient."""
import torch
from torch import nn

CHECK = "precision-exception"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(4, 4)
    def run(x):
        h = fc(x)
        h.register_hook(lambda g: (g * x).to(g.dtype) if fixed else g * x)  # culprit
        return h * 2
    return run, (torch.randn(3, 4),)

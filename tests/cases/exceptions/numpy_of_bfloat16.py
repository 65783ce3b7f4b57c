"""NumPy has no bfloat16."""
import torch
from torch import nn

CHECK = "no-half-kernel"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(4, 3)
    def run(x):
        y = fc(x)
        return (y.float() if fixed else y).numpy()  # culprit
    return run, (torch.randn(5, 4),)

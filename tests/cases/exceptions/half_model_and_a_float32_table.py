"""A float32 table promotes the input of a float16 layer, without autocast."""
import torch
from torch import nn

CHECK = "half-outside-autocast"
RAISES = True
SETTINGS = dict(dtype="float16", mode="no_grad", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(4, 4).half()
    def run(x):
        x = x + torch.linspace(0, 1, 4, dtype=x.dtype if fixed else None)  # culprit
        return fc(x)  # culprit
    return run, (torch.randn(3, 4).half(),)

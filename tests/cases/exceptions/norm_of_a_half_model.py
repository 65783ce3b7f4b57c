"""A float16 layer norm is given a float32 input, without autocast."""
import torch
from torch import nn

CHECK = "half-outside-autocast"
RAISES = True
SETTINGS = dict(dtype="float16", mode="no_grad", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    norm = nn.LayerNorm(4).half()
    def run(x):
        return norm(x if fixed else x.float())  # culprit
    return run, (torch.randn(3, 4).half(),)

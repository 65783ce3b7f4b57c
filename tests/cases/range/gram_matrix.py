"""A Gram matrix overflows before it is divided by the number of pixels."""
import torch
from torch import nn

CHECK = "overflow"
SETTINGS = dict(dtype="float16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    conv = nn.Conv2d(3, 4, 1)
    def run(x):
        f = conv(x).relu().flatten(2)
        n = f.shape[-1]
        gram = (f / n) @ f.mT if fixed else f @ f.mT / n  # culprit
        return gram.float().pow(2).mean()
    return run, (torch.randn(1, 3, 32, 32) * 40,)

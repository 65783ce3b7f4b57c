"""`addcmul` is given bfloat16 in a float16 region."""
import torch
from torch import nn

CHECK = "dtype-mismatch"
RAISES = True
SETTINGS = dict(dtype="float16", mode="train", rules="cuda")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(4, 4)
    def run(x, other):
        h = fc(x)
        return torch.addcmul(h, h, other.half() if fixed else other)  # culprit
    return run, (torch.randn(3, 4), torch.randn(3, 4).bfloat16())

"""bfloat16 probabilities meet float32 targets after the region has ended."""
import torch
import torch.nn.functional as F
from torch import nn

CHECK = "half-outside-autocast"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="train", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(4, 1)
    def run(x, y):
        with torch.autocast("cpu"):
            p = fc(x).sigmoid()
        return F.binary_cross_entropy(p.float() if fixed else p, y)  # culprit
    return run, (torch.randn(3, 4), torch.rand(3, 1))

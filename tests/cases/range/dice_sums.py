"""A Dice score sums 176,400 probabilities in float16."""
import torch
from torch import nn

CHECK = "overflow"
SETTINGS = dict(dtype="float16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    conv = nn.Conv2d(1, 1, 1)
    def run(x, y):
        p = conv(x).sigmoid()
        p = p.float() if fixed else p
        overlap = (p * y).sum()
        union = p.sum() + y.sum()  # culprit
        return 2 * overlap / union
    return run, (torch.randn(1, 1, 420, 420), torch.rand(1, 1, 420, 420).round())

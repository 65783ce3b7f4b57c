"""CUDA's autocast refuses `binary_cross_entropy`, even of float32."""
import torch
import torch.nn.functional as F
from torch import nn

CHECK = "banned-op"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="train", rules="cuda")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(4, 3)
    def run(x, y):
        if fixed:
            return F.binary_cross_entropy_with_logits(fc(x), y)
        return F.binary_cross_entropy(fc(x).sigmoid().float(), y)  # culprit
    return run, (torch.randn(5, 4), torch.rand(5, 3))

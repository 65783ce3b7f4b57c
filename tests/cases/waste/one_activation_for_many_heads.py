"""Six heads each cast the same float32 input."""
import torch
from torch import nn

CHECK = "repeated-cast"
SETTINGS = dict(dtype="bfloat16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    heads = nn.ModuleList(nn.Linear(32, 2) for _ in range(6))
    def run(x):
        x = x.bfloat16() if fixed else x
        return [head(x) for head in heads]  # culprit
    return run, (torch.randn(128, 32),)

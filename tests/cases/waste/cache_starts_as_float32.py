"""An empty float32 cache promotes every key that is appended to it."""
import torch
from torch import nn

CHECK = "promotion"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(16, 16)
    def run(x):
        keys = torch.zeros(0, 16, dtype=torch.bfloat16 if fixed else None)  # culprit
        for token in x:
            keys = torch.cat([keys, fc(token[None])])  # culprit
        return keys
    return run, (torch.randn(24, 16),)

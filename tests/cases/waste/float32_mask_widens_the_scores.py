"""A float32 mask promotes the attention scores."""
import torch
from torch import nn

CHECK = "promotion"
SETTINGS = dict(dtype="bfloat16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(8, 8)
    def run(x, mask):
        scores = fc(x) @ x.mT
        scores = scores + (mask.to(scores.dtype) if fixed else mask)  # culprit
        return scores.softmax(-1) @ x
    return run, (torch.randn(4, 64, 8), torch.randn(64, 64))

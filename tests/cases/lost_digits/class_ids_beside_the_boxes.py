"""Class ids up to 1,200 are stored beside bfloat16 scores."""
import torch
from torch import nn

CHECK = "positions-in-half"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(4, 1200)
    def run(x):
        score, label = fc(x).max(-1, keepdim=True)
        score = score.float() if fixed else score
        return torch.cat([score, label.to(score.dtype)], -1)  # culprit
    return run, (torch.randn(12, 4),)

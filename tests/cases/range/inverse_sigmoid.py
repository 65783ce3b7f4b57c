"""The eps of `logit` is lost beside 1 in bfloat16."""
import torch
from torch import nn

CHECK = "eps-lost"
SETTINGS = dict(dtype="bfloat16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(8, 4)
    def run(x):
        p = (fc(x).float() if fixed else fc(x)).sigmoid()
        return torch.logit(p, eps=1e-5).mean()  # culprit
    return run, (torch.randn(12, 8) * 8,)

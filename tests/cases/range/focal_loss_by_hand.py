"""A sigmoid rounds to 1 in bfloat16 before `log(1 - p)`."""
import torch
from torch import nn

CHECK = "rounded-to-singularity"
SETTINGS = dict(dtype="bfloat16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(8, 4)
    def run(x):
        p = (fc(x).float() if fixed else fc(x)).sigmoid()  # culprit
        return -(p * p * torch.log(1 - p)).mean()  # culprit
    return run, (torch.randn(12, 8) * 6,)

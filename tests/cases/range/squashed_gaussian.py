"""`1 - 1e-5` is 1 in bfloat16, so `atanh` gets a saturated action."""
import torch
from torch import nn

CHECK = "eps-lost"
SETTINGS = dict(dtype="bfloat16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(6, 3)
    def run(x):
        action = (fc(x).float() if fixed else fc(x)).tanh()
        safe = action * (1 - 1e-5)  # culprit
        return torch.atanh(safe).pow(2).mean()  # culprit
    return run, (torch.randn(20, 6) * 4,)

"""`1 - p` is taken after a probability near 1 was rounded to bfloat16."""
import torch
from torch import nn

CHECK = "ruinous-rounding"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(8, 4)
    def run(x):
        logits = fc(x) + 6
        p = (logits.float() if fixed else logits).sigmoid()  # culprit
        miss = 1 - p.float()  # culprit
        return miss * 100
    return run, (torch.randn(12, 8),)

"""An eps of 1e-9 is zero in float16, so `log` gets a zero."""
import torch
from torch import nn

CHECK = "eps-lost"
SETTINGS = dict(dtype="float16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(8, 6)
    def run(x):
        logits = fc(x)
        p = (logits.float() if fixed else logits).softmax(-1)
        return -(p * torch.log(p + 1e-9)).sum(-1).mean()  # culprit
    return run, (torch.randn(6, 8) * 16,)

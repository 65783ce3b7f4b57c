"""An offset of 200 leaves bfloat16 logits no digits for their differences."""
import torch
from torch import nn

CHECK = "ruinous-rounding"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(8, 10)
    def run(x):
        logits = fc(x)
        shifted = (logits.float() if fixed else logits) + 200  # culprit
        return shifted.softmax(-1)
    return run, (torch.randn(16, 8),)

"""A tiny temperature makes the logits overflow, and `multinomial` raises."""
import torch
from torch import nn

CHECK = "overflow"
RAISES = True
SETTINGS = dict(dtype="float16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(8, 20)
    def run(x):
        logits = fc(x)
        logits = (logits.float() if fixed else logits) / 1e-5  # culprit
        return torch.multinomial(logits.softmax(-1), 1)
    return run, (torch.randn(1, 8),)

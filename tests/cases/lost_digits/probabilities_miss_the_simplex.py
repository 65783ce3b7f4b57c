"""bfloat16 probabilities do not sum to 1, and the code asserts that they do."""
import torch
from torch import nn

CHECK = "ruinous-rounding"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(4, 7)
    def run(x):
        p = (fc(x).float() if fixed else fc(x)).softmax(-1)  # culprit
        assert (p.float().sum(-1) - 1).abs().max() < 1e-5  # culprit
        return p
    return run, (torch.randn(30, 4),)

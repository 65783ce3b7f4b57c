"""`1 - beta` rounds to 1 in bfloat16."""
import torch
from torch import nn

CHECK = "ruinous-rounding"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(4, 4)
    def run(x, betas):
        h = fc(x)
        alphas = 1 - (betas if fixed else betas.to(h.dtype))  # culprit
        return (1 - alphas.cumprod(0))[:, None] * h  # culprit
    return run, (torch.randn(100, 4), torch.linspace(1e-4, 2e-3, 100))

"""All distances overflow, and `argmin` picks the first."""
import torch
from torch import nn

CHECK = "overflow"
SETTINGS = dict(dtype="float16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(8, 8)
    def run(x, keys):
        h = fc(x).float() if fixed else fc(x)
        distances = (h[:, None] - keys.to(h.dtype)).square().sum(-1)  # culprit
        return distances.argmin(-1)
    return run, (torch.randn(30, 8) * 300, torch.randn(6, 8) * 300)

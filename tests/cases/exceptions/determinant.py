"""`det` has no kernel for float16."""
import torch
from torch import nn

CHECK = "no-half-kernel"
RAISES = True
SETTINGS = dict(dtype="float16", mode="no_grad", rules="cuda")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(4, 9)
    def run(x):
        m = fc(x).view(-1, 3, 3)
        return torch.linalg.det(m.float() if fixed else m)  # culprit
    return run, (torch.randn(5, 4),)

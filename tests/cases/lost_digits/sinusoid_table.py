"""900 positions are counted in bfloat16 before their sines are taken."""
import torch
from torch import nn

CHECK = "positions-in-half"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(4, 8)
    def run(x):
        h = fc(x)
        positions = torch.arange(len(h), dtype=torch.float32 if fixed else h.dtype)  # culprit
        return h + torch.sin(positions[:, None] * 0.5 ** torch.arange(8))
    return run, (torch.randn(900, 4),)

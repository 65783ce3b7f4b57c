"""bfloat16 holds positions up to 256 exactly."""
import torch
from torch import nn

SETTINGS = dict(dtype="bfloat16", mode="train")

def build():
    torch.manual_seed(0)
    fc = nn.Linear(4, 8)
    def run(x):
        h = fc(x)
        positions = torch.arange(len(h), dtype=h.dtype)
        return h + torch.sin(positions[:, None].float() * 0.5 ** torch.arange(8))
    return run, (torch.randn(200, 4),)

"""`where` drops what a division by zero gave."""
import torch
from torch import nn

SETTINGS = dict(dtype="float16", mode="no_grad")

def build():
    torch.manual_seed(0)
    fc = nn.Linear(8, 5)
    def run(x, counts):
        h = fc(x)
        return torch.where(counts > 0, h / counts.to(h.dtype), 0)
    return run, (torch.randn(4, 8), torch.tensor([1, 0, 3, 1, 0]))

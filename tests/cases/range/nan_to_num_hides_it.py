"""`nan_to_num` turns an overflow into a wrong finite number."""
import torch
from torch import nn

CHECK = "overflow"
SETTINGS = dict(dtype="float16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(8, 8)
    def run(x):
        h = fc(x)
        energy = (h.float() if fixed else h).pow(2).sum(-1)  # culprit
        return energy.nan_to_num().sqrt()
    return run, (torch.randn(6, 8) * 600,)

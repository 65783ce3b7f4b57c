"""Autocast undoes a `.float()` before a product, which then overflows."""
import torch
from torch import nn

CHECK = "overflow"
SETTINGS = dict(dtype="float16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(16, 16)
    def run(x):
        q = fc(x).float()  # culprit
        with torch.autocast("cpu", enabled=not fixed):
            scores = torch.einsum("id,jd->ij", q, q)  # culprit
        return (scores / 1e4).softmax(-1)
    return run, (torch.randn(6, 16) * 200,)

"""The normaliser of linear attention sums over 3,000 keys, and passes float16's largest number."""
import torch
import torch.nn.functional as F
from torch import nn

CHECK = "overflow"
SETTINGS = dict(dtype="float16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    qkv = nn.Linear(8, 24)
    def run(x):
        q, k, v = qkv(x).chunk(3, -1)
        q, k = F.elu(q) + 1, F.elu(k) + 1
        with torch.autocast("cpu", enabled=not fixed):
            q, k, v = (t.float() if fixed else t for t in (q, k, v))
            norm = 1 / (torch.einsum("ld,d->l", q, k.sum(0)) + 1e-6)  # culprit
            return q @ (k.T @ (v / len(v))) * norm[:, None] * len(v)
    return run, (torch.randn(3000, 8) * 6,)

"""CUDA's layer norm returns float32, and the next kernel takes only half precision."""
import torch
from torch import nn

CHECK = "precision-exception"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="no_grad", rules="cuda")

def build(fixed=False):
    torch.manual_seed(0)
    fc, norm = nn.Linear(8, 8), nn.LayerNorm(8)
    def run(x):
        q = norm(fc(x))  # culprit
        if (q.bfloat16() if fixed else q).dtype == torch.float32:
            raise RuntimeError("this attention kernel supports only fp16 and bf16")  # culprit
        return q
    return run, (torch.randn(5, 8),)

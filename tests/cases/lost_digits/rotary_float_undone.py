"""Rotary embeddings are badly wrong at long positions in bf16, although both operands were cast to fp32.

matmul autocasts to bf16 whatever its inputs are, so .float() achieves nothing. Fix: turn autocast off around the
product, or use a broadcast multiply.
"""
import torch

CHECK = "upcast-undone"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def rotate(x, pos, rates):
    angle = pos.float()[:, None] @ rates.float()[None]  # culprit
    a, b = x.chunk(2, -1)
    return torch.cat([a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()], -1)

def rotate_fixed(x, pos, rates):
    with torch.autocast("cpu", enabled=False):
        angle = pos.float()[:, None] @ rates.float()[None]
    a, b = x.chunk(2, -1)
    return torch.cat([a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()], -1)

def build(fixed=False):
    torch.manual_seed(0)
    return rotate_fixed if fixed else rotate, (torch.randn(16, 8), torch.arange(4000, 4016), 100 ** -(torch.arange(4) / 4))

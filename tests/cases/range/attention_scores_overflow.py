"""Attention gives NaN in fp16 on batches with large activations, and is fine in fp32.

The raw dot products pass 65504 before they are scaled; softmax turns the inf into NaN. Fix: scale the query first,
or use scaled_dot_product_attention or bf16.
"""
import torch
from torch import nn

CHECK = "overflow"
SETTINGS = dict(dtype="float16", mode="no_grad")

class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qk, self.v = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        q = k = self.qk(x)
        scores = (q @ k.mT) * 64 ** -0.5  # culprit
        return scores.softmax(-1) @ self.v(x)

class AttentionFixed(Attention):
    def forward(self, x):
        q = k = self.qk(x)
        scores = (q * 64 ** -0.5) @ k.mT
        return scores.softmax(-1) @ self.v(x)

def build(fixed=False):
    torch.manual_seed(0)
    cls = AttentionFixed if fixed else Attention
    return cls(), (torch.randn(2, 6, 64) * 70,)

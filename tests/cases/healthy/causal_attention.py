"""Attention with a -inf causal mask. The infinities are deliberate and softmax removes them."""
import torch
from torch import nn

SETTINGS = dict(dtype="float16", mode="train")

class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x, target):
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        future = torch.ones(6, 6, dtype=torch.bool).triu(1)
        scores = (q @ k.mT / 4).masked_fill(future, float("-inf"))
        mixed = scores.softmax(-1, dtype=torch.float32).to(v.dtype) @ v
        return nn.functional.mse_loss(x + self.out(mixed), target)

def build():
    torch.manual_seed(0)
    return Attention(), (torch.randn(2, 6, 16), torch.randn(2, 6, 16))

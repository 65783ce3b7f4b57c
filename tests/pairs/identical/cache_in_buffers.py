"""Decoding writes a cache that the module owns, which the full forward leaves alone."""

import torch
import torch.nn.functional as F
from torch import nn

A = B = dict(dtype="bfloat16", mode="no_grad")


class Attention(nn.Module):
    def __init__(self, d=32):
        super().__init__()
        self.qkv, self.out = nn.Linear(d, 3 * d), nn.Linear(d, d)
        self.register_buffer("keys", torch.zeros(2, 16, d))
        self.register_buffer("values", torch.zeros(2, 16, d))

    def forward(self, x, at=None):
        q, k, v = self.qkv(x).chunk(3, -1)
        if at is not None:
            self.keys[:, at : at + 1], self.values[:, at : at + 1] = k, v
            k, v = self.keys[:, : at + 1], self.values[:, : at + 1]
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=at is None))


def build():
    torch.manual_seed(9)
    model, x = Attention(), torch.randn(2, 6, 32)
    return (model, (x,)), (lambda x: torch.cat([model(x[:, t : t + 1], t) for t in range(6)], 1), (x,))


TRUTH = dict(verdict="identical", cause=None, modules=[], why="The cache is scratch space.")

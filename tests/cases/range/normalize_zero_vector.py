"""Normalised embeddings are NaN in fp16 for an all-zero input row; fp32 gives zeros.

The default eps of 1e-12, not visible in the user's code, is 0 in fp16, giving 0/0. Fix: normalise in fp32 or pass an
eps that fp16 can hold.
"""
import torch
from torch import nn

CHECK = "eps-lost"
SETTINGS = dict(dtype="float16", mode="no_grad")

class Embed(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 8, bias=False)

    def forward(self, x):
        return nn.functional.normalize(self.proj(x), dim=-1)  # culprit

class EmbedFixed(Embed):
    def forward(self, x):
        return nn.functional.normalize(self.proj(x).float(), dim=-1)

def build(fixed=False):
    torch.manual_seed(0)
    cls = EmbedFixed if fixed else Embed
    x = torch.randn(4, 8)
    x[2] = 0
    return cls(), (x,)

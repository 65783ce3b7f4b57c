"""Mixed precision saves much less memory than expected: after each hand-written linear layer the activations are fp32
again.

bf16 plus an fp32 bias promotes to fp32, and the next matmul casts it down again. Fix: use F.linear, or cast the bias
to the activation's dtype.
"""
import torch
from torch import nn

CHECK = "promotion"
SETTINGS = dict(dtype="bfloat16", mode="train")

class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.b = nn.Parameter(torch.randn(32, 32) / 6), nn.Parameter(torch.zeros(32))

    def forward(self, x):
        h = x @ self.w + self.b  # culprit
        return nn.functional.gelu(h)

class DenseFixed(Dense):
    def forward(self, x):
        h = nn.functional.linear(x, self.w.T, self.b)
        return nn.functional.gelu(h)

def build(fixed=False):
    torch.manual_seed(0)
    cls = DenseFixed if fixed else Dense
    return nn.Sequential(*(cls() for _ in range(4))), (torch.randn(256, 32),)

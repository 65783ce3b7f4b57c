"""A noisy-or loss looks normal in bf16, and one backward pass fills the weights' gradients with NaN.

1 - 1e-6 is exactly 1 in bf16, so the clamp lets p = 1 through to log1p(-p). Fix: upcast before the sigmoid and
clamp.
"""
import torch
from torch import nn

CHECK = "eps-lost"
SETTINGS = dict(dtype="bfloat16", mode="train")

class AnyOf(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 3)

    def forward(self, x):
        p = self.fc(x).sigmoid()
        p = p.clamp(max=1 - 1e-6)  # culprit
        none = torch.log1p(-p).sum(-1)  # culprit
        return (1 - none.exp()).mean()

class AnyOfFixed(AnyOf):
    def forward(self, x):
        p = self.fc(x).float().sigmoid()
        p = p.clamp(max=1 - 1e-6)
        none = torch.log1p(-p).sum(-1)
        return (1 - none.exp()).mean()

def build(fixed=False):
    torch.manual_seed(0)
    cls = AnyOfFixed if fixed else AnyOf
    x = torch.randn(12, 8)
    x[:3] *= 14
    return cls(), (x,)

"""Uniform noise is clamped below 1, and then rounds to 1 in float16."""
import torch
from torch import nn

CHECK = "eps-lost"
SETTINGS = dict(dtype="float16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(8, 400)
    def run(x):
        logits = fc(x)
        u = torch.rand(logits.shape).clamp(1e-6, 1 - 1e-6)  # culprit
        u = u if fixed else u.to(logits.dtype)  # culprit
        return (logits - (-u.log()).log()).softmax(-1)  # culprit
    return run, (torch.randn(40, 8),)

"""Rotary angles near 4,000 are rounded to bfloat16.

After the report Stability-AI/stable-audio-3#81.
"""
import torch

CHECK = "positions-in-half"
SETTINGS = dict(dtype="bfloat16", mode="no_grad", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    stored = torch.float32 if fixed else torch.bfloat16
    def run(q, rates):
        angles = torch.outer(torch.arange(4000.0, 4032), rates).to(stored)  # culprit
        left, right = q.chunk(2, -1)
        return torch.cat([left * angles.cos() - right * angles.sin(), right * angles.cos() + left * angles.sin()], -1)
    return run, (torch.randn(32, 16).to(torch.bfloat16), 10000 ** (-torch.arange(8.0) / 8))

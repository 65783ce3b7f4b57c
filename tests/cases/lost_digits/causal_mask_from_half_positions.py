"""A causal mask compares bfloat16 positions, so tokens see their future."""
import math
import torch

CHECK = "positions-in-half"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    def run(q):
        scores = q @ q.T
        at = torch.arange(len(q)).to(torch.float32 if fixed else scores.dtype)  # culprit
        return scores.masked_fill(at[None] > at[:, None], -math.inf).softmax(-1)
    return run, (torch.randn(400, 2),)

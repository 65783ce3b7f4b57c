"""A softmax gets a row that is all -inf, in any dtype."""
import math
import torch

CHECK = "nonfinite"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    def run(q, pad):
        scores = (q @ q.mT).masked_fill(pad, -1e4 if fixed else -math.inf)  # culprit
        return scores.softmax(-1)  # culprit
    return run, (torch.randn(4, 4), torch.ones(4, 4).triu().bool())

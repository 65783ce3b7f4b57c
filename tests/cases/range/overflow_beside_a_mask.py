"""Scores overflow in the same op that adds a mask of -inf."""
import math
import torch

CHECK = "overflow"
SETTINGS = dict(dtype="float16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    def run(q, mask):
        with torch.autocast("cpu", enabled=not fixed):
            scores = torch.baddbmm(mask, q, q.mT)  # culprit
        return scores.softmax(-1)
    return run, (torch.randn(1, 4, 8) * 150, torch.full((4, 4), -math.inf).triu(1))

"""A softmax over blocks, whose running maximum starts at -inf on purpose."""
import math
import torch

SETTINGS = dict(dtype="float16", mode="no_grad")

def build():
    torch.manual_seed(0)
    def run(q, k):
        top, total = torch.full((4,), -math.inf), torch.zeros(4)
        for block in k.split(3):
            scores = (q @ block.T).float()
            new = torch.maximum(top, scores.amax(-1))
            total = total * (top - new).exp() + (scores - new[:, None]).exp().sum(-1)
            top = new
        return top + total.log()
    return run, (torch.randn(4, 8), torch.randn(12, 8))

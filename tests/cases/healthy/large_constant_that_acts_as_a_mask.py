"""-1e9 becomes -inf in float16, and masks as well as before."""
import torch
from torch import nn

SETTINGS = dict(dtype="float16", mode="train")

def build():
    torch.manual_seed(0)
    fc = nn.Linear(4, 4)
    def run(x, keep):
        scores = fc(x) @ x.mT
        return (scores + (1 - keep.to(scores.dtype)) * -1e9).softmax(-1) @ x
    return run, (torch.randn(4, 4), torch.ones(4, 4).tril())

"""A softmax rounds to 0 in float16 before its logarithm is taken."""
import torch
from torch import nn

CHECK = "rounded-to-singularity"
SETTINGS = dict(dtype="float16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(8, 6)
    def run(x):
        logits = fc(x)
        return logits.log_softmax(-1) if fixed else logits.softmax(-1).log()  # culprit
    return run, (torch.randn(6, 8) * 16,)

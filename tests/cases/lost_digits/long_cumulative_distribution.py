"""3,000 probabilities are recovered from their bfloat16 running sum."""
import torch
from torch import nn

CHECK = "ruinous-rounding"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(4, 3000)
    def run(x, draws):
        p = fc(x).float().softmax(-1)
        cumulative = (p if fixed else p.bfloat16()).cumsum(-1)  # culprit
        return cumulative.float().diff() * 3000
    return run, (torch.randn(2, 4), torch.rand(2, 9))

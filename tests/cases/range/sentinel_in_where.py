"""A sentinel of 1e10 becomes inf in float16, and is multiplied by zero."""
import torch
from torch import nn

CHECK = "constant-out-of-range"
SETTINGS = dict(dtype="float16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(4, 5)
    def run(x, keep):
        h = fc(x)
        far = torch.tensor(6e4 if fixed else 1e10).to(h.dtype)  # culprit
        return (h + (~keep) * far).min(-1).values  # culprit
    return run, (torch.randn(3, 4), torch.tensor([True, False, True, True, False]))

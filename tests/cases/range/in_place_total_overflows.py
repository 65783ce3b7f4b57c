"""A float16 total overflows, and leaves the code as a list."""
import torch
from torch import nn

CHECK = "overflow"
SETTINGS = dict(dtype="float16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(4, 4)
    def run(x):
        total = torch.zeros(4, dtype=torch.float32 if fixed else torch.float16)  # culprit
        for row in x:
            total += fc(row).abs()  # culprit
        return (total / len(x)).tolist()
    return run, (torch.randn(40, 4) * 9000,)

"""Adam's eps is zero in float16."""
import torch
from torch import nn

CHECK = "eps-lost"
SETTINGS = dict(dtype="float16", mode="train", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(4, 2).to(torch.float32 if fixed else torch.float16)
    optimizer = torch.optim.Adam(fc.parameters())
    def run(x):
        (fc(x.to(fc.weight.dtype)).sum() * 1e-3).backward()
        optimizer.step()  # culprit
    return run, (torch.randn(3, 4),)

"""600 backward passes add up in a bfloat16 `.grad`."""
import torch
from torch import nn

CHECK = "accumulation-stalls"
SETTINGS = dict(dtype="bfloat16", mode="train", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    weight = nn.Parameter(torch.ones(4, dtype=torch.float32 if fixed else torch.bfloat16))
    def run(xs):
        for x in xs:
            (weight * x.to(weight.dtype)).sum().backward()  # culprit
        return weight.grad.clone()
    return run, (torch.rand(600, 4) + 0.5,)

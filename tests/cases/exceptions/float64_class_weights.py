"""`cross_entropy` is given float64 class weights."""
import torch
import torch.nn.functional as F
from torch import nn

CHECK = "float64-operand"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    fc, weights = nn.Linear(4, 3), torch.tensor([1, 2, 3], dtype=torch.float32 if fixed else torch.float64)
    def run(x, y):
        return F.cross_entropy(fc(x), y, weight=weights)  # culprit
    return run, (torch.randn(5, 4), torch.randint(3, (5,)))

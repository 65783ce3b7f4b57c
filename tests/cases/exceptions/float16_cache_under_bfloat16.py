"""bfloat16 activations are copied into a float16 cache."""
import torch
from torch import nn

CHECK = "dtype-mismatch"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc, cache = nn.Linear(6, 6), torch.zeros(8, 6, dtype=torch.bfloat16 if fixed else torch.float16)
    def run(x, slots):
        return cache.index_copy(0, slots, fc(x))  # culprit
    return run, (torch.randn(2, 6), torch.tensor([1, 5]))

"""`lerp` is given a float32 buffer and a float16 activation."""
import torch
from torch import nn

CHECK = "dtype-mismatch"
RAISES = True
SETTINGS = dict(dtype="float16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc, memory = nn.Linear(6, 6), torch.randn(4, 6)
    def run(x):
        new = fc(x)
        return torch.lerp(memory, new.float() if fixed else new, 0.1)  # culprit
    return run, (torch.randn(4, 6),)

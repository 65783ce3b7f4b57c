"""An autocast decorator names CUDA, and the tensors are on the CPU."""
import torch
from torch import nn

CHECK = "autocast-wrong-device"
SETTINGS = dict(dtype="float16", mode="no_grad", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(4, 4)
    @torch.autocast("cpu" if fixed else "cuda", torch.float16)  # culprit
    def run(x):
        return fc(x)
    return run, (torch.randn(3, 4),)

"""A region for MPS is entered through an `ExitStack`, around CPU tensors."""
import torch
from torch import nn

CHECK = "autocast-wrong-device"
SETTINGS = dict(dtype="bfloat16", mode="no_grad", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    import contextlib
    conv = nn.Conv1d(2, 2, 1)
    def run(x):
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.amp.autocast("cpu" if fixed else "mps", dtype=torch.float16))  # culprit
            return conv(x)
    return run, (torch.randn(1, 2, 5),)

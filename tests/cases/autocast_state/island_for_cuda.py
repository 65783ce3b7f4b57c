"""Autocast is turned off for CUDA, around CPU tensors."""
import torch

CHECK = "autocast-wrong-device"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")
FIXED_SETTINGS = dict(rules="cuda")

def build(fixed=False):
    torch.manual_seed(0)
    def run(positions, rates):
        with torch.cuda.amp.autocast(enabled=False):  # culprit
            angles = positions @ rates
        return angles.cos()
    return run, (torch.arange(2000.0, 2008)[:, None], torch.rand(1, 4))

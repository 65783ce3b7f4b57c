"""A standard deviation is a difference of two bfloat16 means near 1.

After the report google/CommonLoopUtils#380.
"""
import torch

CHECK = "ruinous-rounding"
SETTINGS = dict(dtype="bfloat16", mode="no_grad", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    stored = torch.float32 if fixed else torch.bfloat16
    def run(scale):
        scale = scale.to(stored)
        mean = scale.mean()  # culprit
        return (scale.square().mean() - mean.square()).abs().sqrt()  # culprit
    return run, ((1 + torch.randn(768) / 40).to(torch.bfloat16),)

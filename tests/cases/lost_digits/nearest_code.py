"""Squared distances far from the origin cancel in a bfloat16 product, so other codes are chosen."""
import torch

CHECK = "ruinous-rounding"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    codes = torch.randn(32, 4) + 20
    def run(x):
        with torch.autocast("cpu", enabled=not fixed):
            distances = (x * x).sum(1, keepdim=True) - 2 * x @ codes.T + (codes * codes).sum(1)  # culprit
        return distances.argmin(1)
    return run, (torch.randn(64, 4) + 20,)

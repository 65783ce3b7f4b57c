"""Coefficients near 1 are rounded to bfloat16, and subtracted from 1.

After the report finegrain-ai/refiners#449.
"""
import torch

CHECK = "ruinous-rounding"
SETTINGS = dict(dtype="bfloat16", mode="no_grad", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    stored = torch.float32 if fixed else torch.bfloat16
    def run(x, betas):
        kept = torch.cumprod(1 - betas, 0).to(stored)  # culprit
        noise = (1 - kept[4:12]).sqrt()  # culprit
        return x.float() * noise.float()[:, None]
    return run, (torch.randn(8, 16).to(torch.bfloat16), torch.linspace(8.5e-4, 1.2e-2, 1000))

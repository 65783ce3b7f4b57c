"""Decays near 1 are exactly 1 in bfloat16.

After the report fkodom/yet-another-retnet#25.
"""
import torch

CHECK = "ruinous-rounding"
SETTINGS = dict(dtype="bfloat16", mode="no_grad", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    stored = torch.float32 if fixed else torch.bfloat16
    def run(values):
        gammas = 1 - torch.tensor([2.0**-9, 2.0**-10], dtype=stored)  # culprit
        ages = torch.arange(256.0).flip(0)
        return (gammas.float()[:, None] ** ages) @ values.float()
    return run, (torch.rand(256, 8).to(torch.bfloat16),)

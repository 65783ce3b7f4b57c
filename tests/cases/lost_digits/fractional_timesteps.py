"""Timesteps near 1,000 are rounded to bfloat16 before their sinusoid.

After the report modelscope/DiffSynth-Studio#562.
"""
import torch
from torch import nn

CHECK = "positions-in-half"
SETTINGS = dict(dtype="bfloat16", mode="no_grad", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    stored = torch.float32 if fixed else torch.bfloat16
    mlp = nn.Linear(32, 8).to(torch.bfloat16)
    def run(timestep):
        timestep = timestep.to(stored)  # culprit
        angles = timestep.double()[:, None] * 10000 ** (-torch.arange(16.0).double() / 16)
        return mlp(torch.cat([angles.cos(), angles.sin()], 1).to(torch.bfloat16))
    return run, (torch.tensor([999.3986, 988.4937, 987.1741, 951.3]),)

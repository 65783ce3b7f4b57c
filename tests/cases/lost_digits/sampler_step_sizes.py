"""A sampler takes differences of noise levels that it has rounded to bfloat16."""
import torch
from torch import nn

CHECK = "ruinous-rounding"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(4, 4)
    def run(x, sigmas):
        velocity = fc(x)
        sigmas = sigmas if fixed else sigmas.to(velocity.dtype)  # culprit
        step = sigmas[1:] - sigmas[:-1]  # culprit
        return velocity * step[:, None]
    return run, (torch.randn(40, 4), torch.linspace(1, 0.9, 41))

"""A diffusion model is worse in bf16: nearby timesteps get the same embedding.

bf16 has a spacing of 4 between 512 and 1024, and sin makes that rounding an error of order one. Fix: keep timesteps
in fp32 until after the sinusoid.
"""
import torch
from torch import nn

CHECK = "positions-in-half"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.time = nn.Linear(4, 8), nn.Linear(8, 8)
        self.register_buffer("rates", 0.7 ** torch.arange(8.0))

    def forward(self, x, step):
        h = self.stem(x)
        step = step.to(h.dtype)  # culprit
        return h + self.time((step.float()[:, None] * self.rates).sin())

class DenoiserFixed(Denoiser):
    def forward(self, x, step):
        h = self.stem(x)
        return h + self.time((step.float()[:, None] * self.rates).sin())

def build(fixed=False):
    torch.manual_seed(0)
    cls = DenoiserFixed if fixed else Denoiser
    return cls(), (torch.randn(4, 4), torch.tensor([998.1, 985.9, 750.0, 601.7]))

"""A clamp to `1 - 1e-4` is a clamp to 1 in bfloat16, where `acos` has an infinite gradient."""
import torch
import torch.nn.functional as F
from torch import nn

CHECK = "eps-lost"
SETTINGS = dict(dtype="bfloat16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(8, 8)
    def run(x):
        z = F.normalize(fc(x), dim=-1)
        cosine = z @ z.T
        cosine = (cosine.float() if fixed else cosine).clamp(-1 + 1e-4, 1 - 1e-4)  # culprit
        return torch.acos(cosine).mean()
    return run, (torch.randn(6, 8),)

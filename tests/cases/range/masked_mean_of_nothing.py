"""A count is clamped to 1e-9, which is zero in float16, and one row has no tokens."""
import torch
from torch import nn

CHECK = "eps-lost"
SETTINGS = dict(dtype="float16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(6, 6)
    def run(x, mask):
        h = fc(x)
        mask = mask[..., None].to(torch.float32 if fixed else h.dtype)
        count = torch.clamp(mask.sum(1), min=1e-9)  # culprit
        return (h * mask).sum(1) / count  # culprit
    return run, (torch.randn(2, 4, 6), torch.tensor([[1, 1, 0, 0], [0, 0, 0, 0]]))

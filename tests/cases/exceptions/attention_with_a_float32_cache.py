"""A bfloat16 query meets a float32 cache after the region has ended."""
import torch
import torch.nn.functional as F
from torch import nn

CHECK = "half-outside-autocast"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="train", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(8, 8)
    def run(x, cache):
        with torch.autocast("cpu"):
            q = fc(x)
        return F.scaled_dot_product_attention(q.float() if fixed else q, cache, cache)  # culprit
    return run, (torch.randn(1, 2, 3, 8), torch.randn(1, 2, 5, 8))

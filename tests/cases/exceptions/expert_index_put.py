"""A top-1 mixture-of-experts layer raises an index-put dtype error as soon as autocast is on.

The buffer follows the fp32 input, the expert returns bf16, and index_put_ neither casts nor promotes. Fix: cast the
source to the destination's dtype.
"""
import torch
from torch import nn

CHECK = "dtype-mismatch"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="train")

class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))

    def forward(self, tokens, route):
        merged = torch.zeros_like(tokens)  # culprit
        for i, expert in enumerate(self.experts):
            mine = route == i
            merged[mine] = expert(tokens[mine])  # culprit
        return merged

class ExpertsFixed(Experts):
    def forward(self, tokens, route):
        merged = torch.zeros_like(tokens)
        for i, expert in enumerate(self.experts):
            mine = route == i
            merged[mine] = expert(tokens[mine]).to(merged.dtype)
        return merged

def build(fixed=False):
    torch.manual_seed(0)
    cls = ExpertsFixed if fixed else Experts
    return cls(), (torch.randn(10, 8), torch.arange(10) % 2)

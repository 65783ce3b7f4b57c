"""On a GPU only, index_add_ complains that a half accumulator got a float source. The same code runs under CPU
autocast.

CUDA autocast runs group_norm in fp32, so its result no longer matches the fp16 accumulator. Fix: cast the source to
the accumulator's dtype.
"""
import torch
from torch import nn

CHECK = "dtype-mismatch"
RAISES = True
SETTINGS = dict(dtype="float16", mode="train", rules="cuda")

class Pool(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm = nn.Linear(8, 8), nn.GroupNorm(2, 8)

    def forward(self, x, bucket):
        h = self.fc(x)
        total = h.new_zeros(3, 8)  # culprit
        return total.index_add_(0, bucket, self.norm(h)).tanh()  # culprit

class PoolFixed(Pool):
    def forward(self, x, bucket):
        h = self.fc(x)
        total = h.new_zeros(3, 8)
        return total.index_add_(0, bucket, self.norm(h).to(total.dtype)).tanh()

def build(fixed=False):
    torch.manual_seed(0)
    cls = PoolFixed if fixed else Pool
    return cls(), (torch.randn(6, 8), torch.arange(6) % 3)

"""A number is split into a bf16 part and a remainder. Once compiled, the remainder is all zeros.

Inductor fuses the cast down and the cast up into nothing. Fix: cut the bits explicitly, or set
emulate_precision_casts.
"""
import torch
from torch import nn

CHECK = "compile-result-differs"
SETTINGS = dict(dtype="bfloat16", mode="no_grad", autocast=False)
BACKEND = "inductor"

class Split(nn.Module):
    def forward(self, update, carried):
        wanted = update + carried
        sent = wanted.to(torch.bfloat16)  # culprit
        return sent, wanted - sent.float()  # culprit

class SplitFixed(nn.Module):
    def forward(self, update, carried):
        wanted = update + carried
        upper = (wanted.view(torch.int32) & -(1 << 16)).view(torch.float32)
        return upper.to(torch.bfloat16), wanted - upper

def build(fixed=False):
    torch.manual_seed(0)
    cls = SplitFixed if fixed else Split
    return cls(), (torch.randn(16, 16), torch.randn(16, 16) * 1e-3)

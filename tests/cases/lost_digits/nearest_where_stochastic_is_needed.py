"""A small update of a bfloat16 table is rounded to nearest, and so lost.

After the report pytorch/ao#1124.
"""
import torch
from torch import nn

CHECK = "update-rounds-away"
SETTINGS = dict(dtype="bfloat16", mode="train", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    table = nn.Embedding(32, 32).to(torch.bfloat16)
    def run(ids):
        loss = table(ids).float().square().sum()
        loss.backward()
        exact = table.weight.detach().float() - 2e-4 * table.weight.grad.float()  # culprit
        if fixed:
            bits = exact.view(torch.int32)
            exact = ((bits + torch.randint(0, 65536, bits.shape, dtype=torch.int32)) & -65536).view(torch.float32)
        table.weight.data.copy_(exact)  # culprit
        return loss.detach()
    return run, (torch.arange(32),)

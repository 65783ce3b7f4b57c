"""An update is computed in float32, and lost when it is written back to bfloat16.

After the report workofart/ml-by-hand#85.
"""
import torch
import torch.nn.functional as F
from torch import nn

CHECK = "update-rounds-away"
SETTINGS = dict(dtype="bfloat16", mode="train", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    norm = nn.LayerNorm(48, bias=False).to(torch.bfloat16)
    master = norm.weight.detach().float()
    def run(x, y):
        loss = F.mse_loss(norm(x).float(), y)
        loss.backward()
        with torch.no_grad():
            step = 6e-4 * norm.weight.grad.float().sign()
            new = master.sub_(step) if fixed else norm.weight.float() - step  # culprit
            norm.weight.copy_(new)  # culprit
        return loss.detach()
    return run, (torch.randn(8, 48).to(torch.bfloat16), torch.randn(8, 48))

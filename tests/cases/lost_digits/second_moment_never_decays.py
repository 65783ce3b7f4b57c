"""Adam's bfloat16 second moment is not changed by a factor of 0.999.

After the report NVIDIA-NeMo/Automodel#2248.
"""
import torch
from torch import nn

CHECK = "update-rounds-away"
SETTINGS = dict(dtype="bfloat16", mode="train", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    stored = torch.float32 if fixed else torch.bfloat16
    fc = nn.Linear(32, 32, bias=False).to(stored)
    optimizer = torch.optim.AdamW(fc.parameters(), lr=1e-2, weight_decay=0, foreach=True)
    def run(x):
        optimizer.zero_grad()
        loss = fc(x.to(fc.weight.dtype)).float().square().mean()
        loss.backward()
        optimizer.step()  # culprit
        return loss.detach()
    run(torch.randn(16, 32) * 4)
    return run, (torch.randn(16, 32),)

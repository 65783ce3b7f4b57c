"""AdamW's steps of 1e-5 are too small for bfloat16 weights."""
import torch
from torch import nn

CHECK = "update-rounds-away"
SETTINGS = dict(dtype="bfloat16", mode="train", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(8, 8).to(torch.float32 if fixed else torch.bfloat16)
    optimizer = torch.optim.AdamW(fc.parameters(), lr=1e-5)
    def run(x):
        with torch.autocast("cpu"):
            loss = fc(x).pow(2).mean()
        loss.backward()
        optimizer.step()  # culprit
        return loss
    return run, (torch.randn(4, 8),)

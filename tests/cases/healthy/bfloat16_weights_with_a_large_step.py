"""The step is large enough for bfloat16 weights to take it."""
import torch
from torch import nn

SETTINGS = dict(dtype="bfloat16", mode="train", autocast=False)

def build():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 4)).bfloat16()
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-2, weight_decay=0)
    def run(x):
        loss = net(x).float().pow(2).mean()
        loss.backward()
        optimizer.step()
        return loss
    return run, (torch.randn(16, 32).bfloat16(),)

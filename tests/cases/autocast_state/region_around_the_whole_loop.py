"""One region spans three optimizer steps, which all use the first weights' casts."""
import torch
from torch import nn

CHECK = "stale-weight-cache"
SETTINGS = dict(dtype="bfloat16", mode="train", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(fc.parameters(), lr=0.1)
    def run(x):
        with torch.autocast("cpu", cache_enabled=not fixed):  # culprit
            for _ in range(3):
                loss = (fc(x) - 1).pow(2).mean()  # culprit
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()  # culprit
        return loss
    return run, (torch.randn(8, 4),)

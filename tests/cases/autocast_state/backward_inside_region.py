"""A layer kept in fp32 on purpose gets inf gradients when backward is called inside the autocast block.

The backward matmuls follow the state at the backward() call, so the fp32 island is differentiated in fp16. Fix: call
backward after leaving the region.
"""
import torch
from torch import nn

CHECK = "backward-inside-autocast"
SETTINGS = dict(dtype="float16", mode="train", autocast=False)

class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 1)

    def loss(self, x, y):
        with torch.autocast("cpu", enabled=False):
            return nn.functional.mse_loss(self.head(x), y)  # culprit

    def forward(self, x, y):
        with torch.autocast("cpu", dtype=torch.float16):  # culprit
            self.loss(x, y).backward()  # culprit
        return self.head.bias.sum()

class StepFixed(Step):
    def forward(self, x, y):
        with torch.autocast("cpu", dtype=torch.float16):
            loss = self.loss(x, y)
        loss.backward()
        return self.head.bias.sum()

def build(fixed=False):
    torch.manual_seed(0)
    cls = StepFixed if fixed else Step
    return cls(), (torch.rand(4, 8) * 200, torch.rand(4, 1) * 5000)

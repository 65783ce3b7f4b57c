"""GradScaler refuses to unscale gradients and does not say which parameter is at fault.

head.weight and head.bias are stored in fp16, so their gradients are too. Fix: keep trainable parameters in fp32.
"""
import torch
from torch import nn

CHECK = "scaler-half-parameters"
RAISES = True
SETTINGS = dict(dtype="float16", mode="train", autocast=False)

class Step(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.body, self.head = nn.Linear(8, 8), head
        self.opt, self.scaler = torch.optim.SGD(self.parameters(), lr=0.1), torch.amp.GradScaler("cpu", init_scale=256.0)

    def loss(self, x, y):
        with torch.autocast("cpu", dtype=torch.float16):
            return nn.functional.mse_loss(self.head(self.body(x)), y)  # culprit

    def forward(self, x, y):
        self.scaler.scale(self.loss(x, y)).backward()
        self.scaler.step(self.opt)  # culprit
        self.scaler.update()
        self.opt.zero_grad()
        return self.loss(x, y)

def build(fixed=False):
    torch.manual_seed(0)
    if fixed:
        return Step(nn.Linear(8, 2)), (torch.randn(6, 8), torch.randn(6, 2))
    return Step(nn.Linear(8, 2).half()), (torch.randn(6, 8), torch.randn(6, 2))  # culprit

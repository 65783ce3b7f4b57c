"""Training nearly stops once gradient clipping is added to an fp16 loop.

Scaled gradients are clipped to norm 1 and then divided by the scale. Fix: call scaler.unscale_(optimizer) before
clipping.
"""
import torch
from torch import nn

CHECK = "clip-before-unscale"
SETTINGS = dict(dtype="float16", mode="train", autocast=False)

class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 2)
        self.opt, self.scaler = torch.optim.SGD(self.parameters(), lr=0.5), torch.amp.GradScaler("cpu", init_scale=1024.0)

    def loss(self, x, y):
        with torch.autocast("cpu", dtype=torch.float16):
            return nn.functional.mse_loss(self.fc(x), y)

    def forward(self, x, y):
        self.scaler.scale(self.loss(x, y)).backward()
        nn.utils.clip_grad_norm_(self.parameters(), 1.0)  # culprit
        self.scaler.step(self.opt)
        self.scaler.update()
        self.opt.zero_grad()
        return self.loss(x, y)

class StepFixed(Step):
    def forward(self, x, y):
        self.scaler.scale(self.loss(x, y)).backward()
        self.scaler.unscale_(self.opt)
        nn.utils.clip_grad_norm_(self.parameters(), 1.0)
        self.scaler.step(self.opt)
        self.scaler.update()
        self.opt.zero_grad()
        return self.loss(x, y)

def build(fixed=False):
    torch.manual_seed(0)
    cls = StepFixed if fixed else Step
    x = torch.randn(32, 8)
    return cls(), (x, x @ torch.randn(8, 2) / 3)

"""An fp16 model stops moving whenever its gradient is large: clipping sets every gradient to zero.

A norm above 256 overflows fp16 when squared, and one over infinity is zero. Fix: square and sum the norms in fp32.
"""
import torch
from torch import nn

CHECK = "overflow"
SETTINGS = dict(dtype="float16", mode="train", autocast=False)
LOW = torch.float16

class Trainer(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 4).to(LOW)
        self.opt = torch.optim.SGD(self.parameters(), lr=0.2)

    def length(self, grads):
        parts = torch.stack([g.norm() for g in grads])
        return (parts * parts).sum().sqrt()  # culprit

    def forward(self, x, y):
        loss = nn.functional.mse_loss(self.fc(x).float(), y, reduction="sum")
        loss.backward()
        grads = [p.grad for p in self.parameters()]
        factor = (1.0 / (self.length(grads) + 1e-4)).clamp(max=1.0)
        for g in grads:
            g.mul_(factor)
        self.opt.step()
        self.opt.zero_grad()
        return loss.detach()

class TrainerFixed(Trainer):
    def length(self, grads):
        return super().length([g.float() for g in grads])

def build(fixed=False):
    torch.manual_seed(0)
    cls = TrainerFixed if fixed else Trainer
    x = torch.randn(64, 8)
    return cls(), (x.to(LOW), x @ torch.randn(8, 4))

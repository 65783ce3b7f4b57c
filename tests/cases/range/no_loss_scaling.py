"""In fp16 without a GradScaler the loss is plausible but the model never learns: every gradient is zero.

Per-element gradients are near 1e-8 and flush to zero when cast to fp16. Fix: use torch.amp.GradScaler, or bf16.
"""
import torch
from torch import nn

CHECK = "gradient-underflow"
SETTINGS = dict(dtype="float16", mode="train")
FIXED_SETTINGS = dict(dtype="bfloat16")

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(8, 16), nn.Linear(16, 32)

    def forward(self, x, target, global_count):
        guess = self.fc2(self.fc1(x).tanh())  # culprit
        return nn.functional.mse_loss(guess, target, reduction="sum") / global_count  # culprit

def build(fixed=False):
    torch.manual_seed(0)
    return Net(), (torch.randn(8, 8), torch.randn(8, 32) * 0.1, 2 ** 27)

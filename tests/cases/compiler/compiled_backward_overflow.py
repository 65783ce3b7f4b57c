"""Eager gradients are finite. After torch.compile the gradients of an fp32 block are inf, with backward still outside
autocast.

AOTAutograd traces backward under the autocast state around the compiled call, so the island's backward is fp16. Fix:
set torch._functorch.config.backward_pass_autocast = "off", or open autocast inside the compiled function (done
here).
"""
import torch
from torch import nn

CHECK = "compile-backward-autocast"
SETTINGS = dict(dtype="float16", mode="train")
BACKEND = "aot_eager"
FIXED_SETTINGS = dict(autocast=False)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.head = nn.Linear(4, 8), nn.Linear(8, 1)

    def forward(self, ctx, x, y):
        bias = self.gate(ctx).mean()
        with torch.autocast("cpu", enabled=False):  # culprit
            guess = self.head(x)  # culprit
        return nn.functional.mse_loss(guess, y) + bias

class NetFixed(Net):
    def forward(self, ctx, x, y):
        with torch.autocast("cpu", dtype=torch.float16):
            return super().forward(ctx, x, y)

def build(fixed=False):
    torch.manual_seed(0)
    cls = NetFixed if fixed else Net
    return cls(), (torch.randn(4, 4), torch.rand(4, 8) * 200, torch.rand(4, 1) * 5000)

"""Under a static loss scale, an orthogonalising optimizer turns the hidden matrices into NaN although every gradient is
finite.

The scaled momentum is cast to fp16 before it is normalised. Fix: normalise in fp32, then cast.
"""
import torch
import torch.nn.functional as F
from torch import nn

CHECK = "overflow"
SETTINGS = dict(dtype="float16", mode="train", autocast=False)
LOW = torch.float16
SCALE = 4096.0

def iterate(x):
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x

def polar(g):
    x = g.to(LOW)  # culprit
    x = x / (x.norm() + 1e-7)  # culprit
    return iterate(x)

def polar_fixed(g):
    x = g / (g.norm() + 1e-7)
    return iterate(x.to(LOW))

class Orthogonal(torch.optim.Optimizer):
    def __init__(self, params, polar):
        super().__init__(params, dict(lr=0.02, beta=0.95))
        self.polar = polar

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                buf = self.state[p]["momentum"]
                buf.mul_(group["beta"]).add_(p.grad)
                p.add_(self.polar(p.grad + group["beta"] * buf), alpha=-group["lr"])

class Block(nn.Module):
    def __init__(self, d):
        super().__init__()
        self.norm, self.up, self.down, self.drop = nn.LayerNorm(d), nn.Linear(d, d), nn.Linear(d, d), nn.Dropout(0.1)

    def forward(self, x):
        return x + self.drop(self.down(F.gelu(self.up(self.norm(x)))))

class Trainer(nn.Module):
    def __init__(self, polar, d=24):
        super().__init__()
        self.inp, self.blocks, self.head = nn.Linear(10, d), nn.Sequential(Block(d), Block(d)), nn.Linear(d, 4)
        hidden = [p for p in self.blocks.parameters() if p.ndim == 2]
        self.opt = Orthogonal(hidden, polar)
        for p in hidden:
            self.opt.state[p]["momentum"] = torch.randn_like(p) * 6 * SCALE

    def forward(self, x, y):
        with torch.autocast("cpu", dtype=LOW):
            loss = F.mse_loss(self.head(self.blocks(self.inp(x))).float(), y)
        (loss * SCALE).backward()
        self.opt.step()
        self.zero_grad()
        return loss.detach()

def build(fixed=False):
    torch.manual_seed(0)
    orthogonalise = polar_fixed if fixed else polar
    return Trainer(orthogonalise), (torch.randn(64, 10), torch.randn(64, 4))

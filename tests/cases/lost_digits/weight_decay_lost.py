"""With bf16 weights and stochastic rounding the model learns, but weight decay has no effect at any setting.

Multiplying a bf16 number by 0.9995 gives the same number. Fix: apply the decay in fp32, before the stochastic
rounding.
"""
import torch
from torch import nn

CHECK = "update-rounds-away"
SETTINGS = dict(dtype="bfloat16", mode="train", autocast=False)
LOW, RATE, DECAY = torch.bfloat16, 5e-3, 0.1

def store_randomly(weight, exact):
    if weight.dtype == torch.bfloat16:
        bits = exact.view(torch.int32)
        exact = ((bits + torch.randint_like(bits, 1 << 16)) & -(1 << 16)).view(torch.float32)
    weight.copy_(exact)

class SignDescent(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    def shrunk(self, weight):
        weight.mul_(1 - RATE * DECAY)  # culprit
        return weight.float()

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            store_randomly(weight, self.shrunk(weight) - RATE * weight.grad.float().sign())

class SignDescentFixed(SignDescent):
    def shrunk(self, weight):
        return weight.float() * (1 - RATE * DECAY)

class Trainer(nn.Module):
    def __init__(self, optimizer):
        super().__init__()
        self.fc = nn.Linear(64, 64, bias=False).to(LOW)
        self.opt = optimizer(self.parameters())

    def forward(self, x, y):
        loss = nn.functional.mse_loss(self.fc(x).float(), y)
        loss.backward()
        self.opt.step()
        self.opt.zero_grad()
        return loss.detach()

def build(fixed=False):
    torch.manual_seed(0)
    optimizer = SignDescentFixed if fixed else SignDescent
    return Trainer(optimizer), (torch.randn(16, 64).to(LOW), torch.randn(16, 64))

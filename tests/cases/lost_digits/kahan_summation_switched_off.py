"""Without its compensation buffer, an optimizer loses its bfloat16 updates.

After the report pytorch/torchdistx#52.
"""
import torch
from torch import nn

CHECK = "update-rounds-away"
SETTINGS = dict(dtype="bfloat16", mode="train", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(24, 24, bias=False).to(torch.bfloat16)
    carry = torch.zeros(24, 24, dtype=torch.bfloat16)
    def run(x):
        loss = fc(x).float().abs().mean()
        loss.backward()
        p, grad = fc.weight.data, fc.weight.grad
        size = grad.abs().add_(1e-8)
        if fixed:
            carry.addcdiv_(grad, size, value=-2e-5)
            old = p.detach().clone()
            p.add_(carry)
            carry.add_(old.sub_(p))
        else:
            p.addcdiv_(grad, size, value=-2e-5)  # culprit
        return loss.detach()
    return run, (torch.randn(8, 24).to(torch.bfloat16),)

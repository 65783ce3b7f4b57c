"""A rewritten norm gives the same loss, and trains worse."""
import torch
import torch.nn.functional as F
from torch import nn

A = dict(dtype="bfloat16")
B = dict(dtype="bfloat16")


class Norm(nn.Module):
    def __init__(self, is_rewritten):
        super().__init__()
        self.gain, self.is_rewritten = nn.Parameter(torch.ones(40)), is_rewritten

    def forward(self, x):
        power = x.float().square().mean(-1, keepdim=True)
        if self.is_rewritten:
            power = power.detach()  # culprit
        return x * torch.rsqrt(power + 1e-6) * self.gain


def build():
    torch.manual_seed(12)
    a, b = (nn.Sequential(nn.Linear(10, 40), Norm(new), nn.Tanh(), nn.Linear(40, 5)) for new in (False, True))
    b.load_state_dict(a.state_dict())
    x, y = torch.randn(12, 10), torch.randint(5, (12,))
    return (lambda x: F.cross_entropy(a(x), y), (x,)), (lambda x: F.cross_entropy(b(x), y), (x,))


TRUTH = dict(verdict="differs", cause="logic", modules=[])

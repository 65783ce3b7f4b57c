"""One server has loaded a checkpoint from a few steps earlier for one adapter."""
import torch
import torch.nn.functional as F
from torch import nn

A = dict(dtype="float16", mode="no_grad")
B = dict(dtype="float16", mode="no_grad")


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.low, self.high = nn.Linear(28, 28), nn.Linear(28, 4, bias=False), nn.Linear(4, 28, bias=False)

    def forward(self, x):
        return F.relu(self.base(x) + 0.1 * self.high(self.low(x)))


def build():
    torch.manual_seed(16)
    a, b = (nn.Sequential(*(Adapted() for _ in range(3))) for _ in range(2))
    b.load_state_dict(a.state_dict())
    b[1].high.weight.data += 1e-3 * torch.randn(28, 4)
    x = torch.randn(5, 28)
    return (a, (x,)), (b, (x,))


TRUTH = dict(verdict="differs", cause="weights", modules=["1.high"])

"""A backend's table of decompositions has a wrong derivative for SiLU."""
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd

A = dict(dtype="bfloat16")
B = dict(dtype="bfloat16")


def silu_backward(grad, x):
    return grad * torch.sigmoid(x)


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = nn.Linear(12, 48), nn.Linear(48, 48), nn.Linear(48, 3)

    def forward(self, x, y):
        x = torch.tanh(self.first(x))
        x = F.silu(self.second(x) * 4)  # culprit
        return F.smooth_l1_loss(self.third(x), y)


def build():
    torch.manual_seed(13)
    table = {torch.ops.aten.silu_backward.default: silu_backward}
    backend = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph.forward), decompositions=table)
    model, batch = Regressor(), (torch.randn(20, 12), torch.randn(20, 3))
    return (model, batch), (torch.compile(model, backend=backend), batch)


TRUTH = dict(verdict="differs", cause="compiler", modules=[])

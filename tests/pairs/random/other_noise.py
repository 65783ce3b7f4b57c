"""Two samplers of a latent model draw their noise with other functions."""
import torch
import torch.nn.functional as F
from torch import nn

A = dict(dtype="bfloat16", mode="no_grad")
B = dict(dtype="bfloat16", mode="no_grad")


class Latent(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(20, 32), nn.Sequential(nn.Linear(16, 40), nn.Tanh(), nn.Linear(40, 20))

    def forward(self, x, seed):
        mean, spread = self.encode(x).chunk(2, -1)
        noise = torch.randn(mean.shape, generator=torch.Generator().manual_seed(seed))  # culprit
        return self.decode(mean + noise * F.softplus(spread))


def build():
    torch.manual_seed(8)
    model, x = Latent(), torch.randn(6, 20)
    return (model, (x, 1)), (model, (x, 2))


TRUTH = dict(verdict="differs", cause="random", modules=[])

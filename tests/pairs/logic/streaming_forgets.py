"""A streaming audio model drops the context of its last convolution between chunks."""
import torch
import torch.nn.functional as F
from torch import nn

A = dict(dtype="float16", mode="no_grad")
B = dict(dtype="float16", mode="no_grad")


class Causal(nn.Module):
    def __init__(self, remembers):
        super().__init__()
        self.conv, self.remembers = nn.Conv1d(16, 16, 3), remembers

    def forward(self, x, state):
        past = state.get(self) if self.remembers else None
        x = F.pad(x, (2, 0)) if past is None else torch.cat([past, x], -1)  # culprit
        state[self] = x[..., -2:]
        return torch.tanh(self.conv(x))


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = nn.ModuleList(Causal(index < 2) for index in range(3))

    def forward(self, wave, size):
        state, pieces = {}, []
        for x in wave.split(size, -1):
            for layer in self.stack:
                x = layer(x, state)
            pieces.append(x)
        return torch.cat(pieces, -1)


def build():
    torch.manual_seed(5)
    model, wave = Denoiser(), torch.randn(1, 16, 32)
    return (model, (wave, 32)), (model, (wave, 8))


TRUTH = dict(verdict="differs", cause="logic", modules=["stack.2", "stack.2.conv"])

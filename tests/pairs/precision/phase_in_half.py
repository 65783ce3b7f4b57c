"""A vocoder's oscillator adds up its phase in the dtype of its network."""
import torch
from torch import nn

A = dict(mode="no_grad", autocast=False)
B = dict(dtype="bfloat16", mode="no_grad")


class Oscillator(nn.Module):
    def __init__(self):
        super().__init__()
        self.loudness, self.mix = nn.Linear(8, 16), nn.Linear(16, 4)

    def forward(self, features, pitch):
        loudness = self.loudness(features).sigmoid()
        phase = pitch.cumsum(1).to(loudness.dtype)  # culprit
        return self.mix(loudness * phase.sin())


def build():
    torch.manual_seed(14)
    model, args = Oscillator(), (torch.randn(1, 400, 8), torch.rand(1, 400, 16) * 3)
    return (model, args), (model, args)


TRUTH = dict(verdict="differs", cause="precision", modules=[])

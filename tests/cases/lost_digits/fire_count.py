"""An integrate-and-fire recogniser fires another number of tokens than its transcript has under bf16, and the loss
raises a shape error.

The bf16 running sum misses or repeats whole numbers. Fix: integrate in a wider dtype.
"""
import torch
import torch.nn.functional as F
from torch import nn

CHECK = "ruinous-rounding"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="train")

class Recogniser(nn.Module):
    def __init__(self, d=16):
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(10, d, 3, padding=1), nn.GELU(), nn.Dropout(0.1), nn.Conv1d(d, d, 3, padding=1))
        self.norm, self.weigh, self.head = nn.LayerNorm(d), nn.Linear(d, 1), nn.Linear(d, 20)

    def weights(self, h):
        return self.weigh(h)[:, 0].sigmoid()  # culprit

    def forward(self, features, text):
        h = self.norm(self.front(features)[0].T)
        alpha = self.weights(h)
        quantity = (alpha.float().sum() - len(text)).abs() / len(text)
        alpha = alpha * ((len(text) + 0.1) / alpha.sum())  # culprit
        reached = alpha.cumsum(0).floor()  # culprit
        fired = reached > F.pad(reached[:-1], (1, 0))
        running = (alpha[:, None].float() * h.float()).cumsum(0)[fired]
        tokens = running - F.pad(running[:-1], (0, 0, 1, 0))
        return F.cross_entropy(self.head(tokens), text) + quantity

class RecogniserFixed(Recogniser):
    def weights(self, h):
        return self.weigh(h)[:, 0].float().sigmoid()

def build(fixed=False):
    torch.manual_seed(0)
    cls = RecogniserFixed if fixed else Recogniser
    return cls(), (torch.randn(1, 10, 900), torch.randint(20, (301,)))

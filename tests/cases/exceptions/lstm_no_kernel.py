"""An LSTM under CPU autocast fails with a oneDNN message that does not mention dtypes. Seen on an AVX2 CPU; newer CPUs
may run it.

Autocast casts the fused LSTM to bf16 after the fp32 path was chosen, and this CPU has no such kernel. Fix: run the
LSTM with autocast off.
"""
import torch
from torch import nn

CHECK = "no-half-kernel"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.head = nn.Embedding(10, 8), nn.LSTM(8, 8), nn.Linear(8, 3)

    def forward(self, ids):
        states, _ = self.rnn(self.embed(ids))  # culprit
        return self.head(states)

class TaggerFixed(Tagger):
    def forward(self, ids):
        with torch.autocast("cpu", enabled=False):
            states, _ = self.rnn(self.embed(ids))
        return self.head(states)

def build(fixed=False):
    torch.manual_seed(0)
    cls = TaggerFixed if fixed else Tagger
    return cls(), (torch.randint(10, (5, 2)),)

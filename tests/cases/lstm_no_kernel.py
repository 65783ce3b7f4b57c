"""An LSTM under CPU autocast fails with a oneDNN message that does not mention dtypes. Seen on an AVX2 CPU; newer CPUs may run it."""

import torch
from torch import nn

SETTINGS = dict(dtype="bfloat16", mode="no_grad")
DEPENDS_ON_CPU = True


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


def _make(cls):
    torch.manual_seed(0)
    return cls(), (torch.randint(10, (5, 2)),)


def build():
    return _make(Tagger)


def build_fixed():
    return _make(TaggerFixed)


TRUTH = dict(
    kind="low-precision-unsupported",
    symptom="exception",
    phase="forward",
    cause="Autocast casts the fused LSTM to bf16 after the fp32 path was chosen, and this CPU has no such kernel.",
    fix="Run the LSTM with autocast off.",
)

"""A GRU with a CTC loss."""
import torch
import torch.nn.functional as F
from torch import nn

SETTINGS = dict(dtype="float16", mode="train")

def build():
    torch.manual_seed(0)
    rnn, head = nn.GRU(4, 8), nn.Linear(8, 5)
    def run(x, y):
        return F.ctc_loss(head(rnn(x)[0]).log_softmax(-1), y, [12, 12], [3, 3])
    return run, (torch.randn(12, 2, 4), torch.randint(1, 5, (2, 3)))

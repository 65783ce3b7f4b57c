"""Message passing stops with a scatter dtype error in fp16; the message names neither dtype.

A default-dtype accumulator receives fp16 messages through scatter_reduce_. Fix: cast the messages up to the
accumulator's dtype.
"""
import torch
from torch import nn

CHECK = "dtype-mismatch"
RAISES = True
SETTINGS = dict(dtype="float16", mode="train")

class Messages(nn.Module):
    def __init__(self):
        super().__init__()
        self.edge = nn.Linear(12, 6)

    def forward(self, nodes, src, dst):
        msg = self.edge(torch.cat([nodes[src], nodes[dst]], -1)).tanh()
        inbox = torch.zeros(len(nodes), 6)  # culprit
        inbox.scatter_reduce_(0, dst[:, None].expand_as(msg), msg, "mean", include_self=False)  # culprit
        return nodes + inbox

class MessagesFixed(Messages):
    def forward(self, nodes, src, dst):
        msg = self.edge(torch.cat([nodes[src], nodes[dst]], -1)).tanh()
        inbox = torch.zeros(len(nodes), 6)
        inbox.scatter_reduce_(0, dst[:, None].expand_as(msg), msg.to(inbox.dtype), "mean", include_self=False)
        return nodes + inbox

def build(fixed=False):
    torch.manual_seed(0)
    cls = MessagesFixed if fixed else Messages
    return cls(), (torch.randn(5, 6), torch.randint(5, (12,)), torch.randint(5, (12,)))

"""Selective checkpointing of a layer that is applied twice fails in backward with a message about a missing _to_copy.

The second forward hit the weight cache and cast nothing; its recompute casts, so the op lists differ. Fix: pass
cache_enabled=False to autocast.
"""
import functools
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

CHECK = "checkpoint-weight-cache"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="train", autocast=False)

keep = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default, torch.ops.aten._to_copy.default])

class Looped(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)

    def block(self, h):
        return self.fc(h).tanh()  # culprit

    def forward(self, h):
        with torch.autocast("cpu", dtype=torch.bfloat16):  # culprit
            for _ in range(2):
                h = checkpoint(self.block, h, use_reentrant=False, context_fn=keep)  # culprit
        return h

class LoopedFixed(Looped):
    def forward(self, h):
        with torch.autocast("cpu", dtype=torch.bfloat16, cache_enabled=False):
            for _ in range(2):
                h = checkpoint(self.block, h, use_reentrant=False, context_fn=keep)
        return h

def build(fixed=False):
    torch.manual_seed(0)
    cls = LoopedFixed if fixed else Looped
    return cls(), (torch.randn(4, 8),)

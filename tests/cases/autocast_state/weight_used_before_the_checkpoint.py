"""Forward finds a weight's cast in the cache, and the selective recompute does not."""
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

CHECK = "checkpoint-weight-cache"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="train", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    from functools import partial
    from torch.utils.checkpoint import create_selective_checkpoint_contexts
    fc = nn.Linear(4, 4)
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten._to_copy.default])
    def run(x):
        with torch.autocast("cpu", cache_enabled=not fixed):  # culprit
            h = fc(x).float()
            return checkpoint(lambda h: fc(h).sin(), h, use_reentrant=False, context_fn=contexts)  # culprit
    return run, (torch.randn(3, 4),)

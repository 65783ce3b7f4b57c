"""A compiled float32 block is called within a region, and so gets a bfloat16 backward."""
import torch
from torch import nn

CHECK = "compile-backward-autocast"
SETTINGS = dict(dtype="bfloat16", mode="train", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    body, head = nn.Linear(4, 4), nn.Linear(4, 2)
    def block(x):
        with torch.autocast("cpu", enabled=False):
            return head(x.float())  # culprit
    compiled = torch.compile(block, backend="aot_eager")
    def run(x):
        with torch.autocast("cpu"):
            h = body(x)
            if not fixed:
                return compiled(h)  # culprit
        return compiled(h)
    return run, (torch.randn(3, 4),)

"""An embedding is given floats, which fails in float32 too."""
import torch
from torch import nn

CHECK = "unrelated-exception"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc, table = nn.Linear(4, 3), nn.Embedding(9, 2)
    def run(x):
        ids = fc(x).abs().round()
        return table(ids.long() if fixed else ids)  # culprit
    return run, (torch.randn(5, 4),)

"""An encoder takes its fast path only in eager mode, and so returns another dtype."""
import torch
from torch import nn

CHECK = "compile-dtype-differs"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")
BACKEND = "aot_eager"

def build(fixed=False):
    torch.manual_seed(0)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    def run(x):
        y = encoder(x)  # culprit
        return (y.float() if fixed else y).mean(1)
    return run, (torch.randn(2, 5, 8),)

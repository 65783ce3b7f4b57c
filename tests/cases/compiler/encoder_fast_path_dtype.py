"""In eval mode under CPU autocast a stock encoder layer returns bf16 in eager and fp32 when compiled.

Eager takes the fused fast path, whose autocast check looks at CUDA only; the compiled graph keeps an fp32 residual.
Fix: pin the output dtype (done here), or call torch.backends.mha.set_fastpath_enabled(False).
"""
import torch
from torch import nn

CHECK = "compile-dtype-differs"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")
BACKEND = "aot_eager"

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

    def forward(self, x):
        return self.layer(x)  # culprit

class NetFixed(Net):
    def forward(self, x):
        return self.layer(x).to(x.dtype)

def build(fixed=False):
    torch.manual_seed(0)
    cls = NetFixed if fixed else Net
    return cls().eval(), (torch.randn(2, 4, 16),)

"""In eval mode under CPU autocast a stock encoder layer returns bf16 in eager and fp32 when compiled."""

import torch
from torch import nn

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


def _make(cls):
    torch.manual_seed(0)
    return cls().eval(), (torch.randn(2, 4, 16),)


def build():
    return _make(Net)


def build_fixed():
    return _make(NetFixed)


TRUTH = dict(
    kind="compile-dtype-differs",
    symptom="silent",
    phase="compile",
    cause="Eager takes the fused fast path, whose autocast check looks at CUDA only; the compiled graph keeps an fp32 residual.",
    fix="Pin the output dtype (done here), or call torch.backends.mha.set_fastpath_enabled(False).",
)

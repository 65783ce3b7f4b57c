"""Values near 1e5 are cast to float8 without a scale."""
import torch

CHECK = "overflow"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    def run(x):
        scale = x.abs().max() / 1e4 if fixed else 1.0
        return (x / scale).to(torch.float8_e5m2).float() * scale  # culprit
    return run, (torch.randn(8) * 1e5,)

"""A variance of 2e5 is cast to float16, and its channel becomes zero.

After the report apple/coreai-torch#54.
"""
import torch

CHECK = "overflow"
SETTINGS = dict(dtype="float16", mode="no_grad", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    stored = torch.float32 if fixed else torch.float16
    variance = torch.cat([torch.ones(7), torch.tensor([2e5])])
    def run(x):
        spread = variance.to(stored)  # culprit
        return (x * torch.rsqrt(spread + 1e-5)).half()
    return run, ((torch.randn(16, 8) * variance.sqrt()).half(),)

"""A bfloat16 product makes squared distances negative, before `sqrt`."""
import torch

CHECK = "ruinous-rounding"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    def run(x):
        with torch.autocast("cpu", enabled=not fixed):
            products = x @ x.T  # culprit
        norms = (x * x).sum(-1)
        squares = norms[:, None] + norms[None] - 2 * products  # culprit
        return (squares + 1e-2).sqrt()  # culprit
    return run, (torch.randn(12, 8) + 4,)

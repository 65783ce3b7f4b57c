"""The compiled branch avoids the matrix product, and so stays in float32."""
import torch

CHECK = "compile-dtype-differs"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")
BACKEND = "aot_eager"

def build(fixed=False):
    torch.manual_seed(0)
    w = torch.randn(4, 4)
    def run(x):
        y = (x[..., None] * w).sum(1) if torch.compiler.is_compiling() else x @ w  # culprit
        return y.float() if fixed else y
    return run, (torch.randn(3, 4),)

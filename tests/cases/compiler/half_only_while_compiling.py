"""Only the compiled branch gives `lerp` a bfloat16 operand."""
import torch

CHECK = "compile-fails"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")
BACKEND = "aot_eager"

def build(fixed=False):
    torch.manual_seed(0)
    w = torch.randn(4, 4)
    def run(x):
        y = x @ w if torch.compiler.is_compiling() and not fixed else x * 2
        return torch.lerp(x, y, 0.5)  # culprit
    return run, (torch.randn(3, 4),)

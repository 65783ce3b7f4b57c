"""A Gram matrix that was rounded to bfloat16 is not positive definite, and `cholesky` raises."""
import torch

CHECK = "ruinous-rounding"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    def run(x):
        with torch.autocast("cpu", enabled=not fixed):
            gram = x.T @ x  # culprit
        return torch.linalg.cholesky(gram + 1e-2 * torch.eye(12)).diagonal().log().sum()  # culprit
    return run, (torch.randn(40, 3) @ torch.randn(3, 12),)

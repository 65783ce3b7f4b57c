"""A mask of -1e9 becomes -inf in float16, and one row is all masked."""
import torch

CHECK = "constant-out-of-range"
SETTINGS = dict(dtype="float16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    def run(q, keep):
        scores = q @ q.mT
        bias = (1 - keep.to(scores.dtype)) * (-1e4 if fixed else -1e9)  # culprit
        return (scores + bias[:, None]).softmax(-1)[:1 if fixed else 2]
    return run, (torch.randn(2, 4, 4), torch.tensor([[1.0, 1, 0, 0], [0, 0, 0, 0]]))

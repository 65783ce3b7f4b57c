"""A large bias for each position swallows the bfloat16 scores."""
import torch

CHECK = "ruinous-rounding"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    def run(q):
        scores = q[-8:] @ q.T
        bias = torch.arange(len(q)) * 0.7
        scores = scores.float() + bias if fixed else scores + bias.to(scores.dtype)  # culprit
        return scores.softmax(-1)
    return run, (torch.randn(700, 2),)

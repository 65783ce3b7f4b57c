"""The eps of `cosine_similarity` is zero in float16, so a row of zeros gives NaN."""
import torch
import torch.nn.functional as F
from torch import nn

CHECK = "eps-lost"
SETTINGS = dict(dtype="float16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    embed = nn.Linear(6, 6, bias=False)
    x = torch.randn(4, 6)
    x[1] = 0
    def run(x, y):
        a, b = embed(x), embed(y)
        a, b = (a.float(), b.float()) if fixed else (a, b)
        return F.cosine_similarity(a, b).detach() + a.mean()  # culprit
    return run, (x, torch.randn(4, 6))

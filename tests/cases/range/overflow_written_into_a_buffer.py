"""A float32 exponential overflows when it is stored in a float16 buffer."""
import torch
from torch import nn

CHECK = "overflow"
SETTINGS = dict(dtype="float16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(4, 4)
    def run(x):
        out = torch.empty(3, 4, dtype=torch.float32 if fixed else torch.float16)  # culprit
        for row in range(3):
            out[row] = fc(x[row]).float().exp()  # culprit
        return out / out.sum(-1, keepdim=True)
    return run, (torch.randn(3, 4) * torch.tensor([[30.0], [1], [1]]),)

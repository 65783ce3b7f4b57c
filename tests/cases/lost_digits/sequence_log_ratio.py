"""Log-probabilities are summed over a sequence in bfloat16, and then subtracted."""
import torch
from torch import nn

CHECK = "ruinous-rounding"
SETTINGS = dict(dtype="bfloat16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    head = nn.Linear(4, 30)
    def run(x, reference):
        logits = head(x)
        logp = (logits.float() if fixed else logits).log_softmax(-1)[..., 0].sum(-1)  # culprit
        return logp - reference
    x = torch.randn(6, 200, 4)
    return run, (x, head(x).log_softmax(-1)[..., 0].sum(-1).detach() + torch.randn(6) * 3)

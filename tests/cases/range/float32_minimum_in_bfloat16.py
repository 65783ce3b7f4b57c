"""float32's least number does not fit in bfloat16 scores."""
import torch

CHECK = "constant-out-of-range"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    def run(q, mask):
        scores = q @ q.mT
        return scores.masked_fill_(mask, torch.finfo(scores.dtype if fixed else q.dtype).min).softmax(-1)  # culprit
    return run, (torch.randn(4, 4), torch.ones(4, 4).triu(1).bool())

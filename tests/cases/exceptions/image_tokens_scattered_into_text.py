"""bfloat16 image tokens are scattered into float32 embeddings."""
import torch
from torch import nn

CHECK = "dtype-mismatch"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    embed, project = nn.Embedding(10, 8), nn.Linear(5, 8)
    def run(ids, patches):
        text, image = embed(ids), project(patches)
        return text.masked_scatter((ids == 0)[:, None], image.to(text.dtype) if fixed else image)  # culprit
    return run, (torch.tensor([3, 0, 0, 7]), torch.randn(2, 5))

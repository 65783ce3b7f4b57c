"""Small steps are added one by one to a bfloat16 position near 180.

After the report tensorflow/tensorflow#115731.
"""
import torch

CHECK = "ruinous-rounding"
SETTINGS = dict(dtype="bfloat16", mode="no_grad", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    stored = torch.float32 if fixed else torch.bfloat16
    def run(steps):
        place, path = torch.full((4,), 180.0, dtype=stored), []  # culprit
        for step in steps:
            place = place + step  # culprit
            path.append(place)
        return torch.stack(path).float() - 180
    return run, (torch.randn(60, 4).to(torch.bfloat16),)

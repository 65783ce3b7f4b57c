"""A float16 grid is too coarse for an image of 512 pixels.

After the report pytorch/pytorch#96429.
"""
import torch
import torch.nn.functional as F

CHECK = "ruinous-rounding"
SETTINGS = dict(dtype="float16", mode="no_grad", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    stored = torch.float32 if fixed else torch.float16
    def run(image, theta):
        grid = F.affine_grid(theta, (1, 1, 24, 24), align_corners=False)
        grid = grid.to(stored)  # culprit
        return F.grid_sample(image, grid.float(), align_corners=False)
    return run, (torch.randn(1, 1, 512, 512), torch.tensor([[[0.9, 0.1, 0], [-0.1, 0.9, 0]]]))

"""Points far from the origin are rotated in bfloat16 before the camera is subtracted."""
import torch

CHECK = "ruinous-rounding"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    rotation = torch.linalg.qr(torch.randn(3, 3)).Q
    def run(points, camera):
        with torch.autocast("cpu", enabled=not fixed):
            turned = points @ rotation  # culprit
        return turned - camera
    centre = torch.full((3,), 500.0)
    return run, (centre + torch.randn(30, 3), centre @ rotation)

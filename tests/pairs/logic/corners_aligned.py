"""A depth decoder was ported with the other convention for upsampling."""
import torch
import torch.nn.functional as F
from torch import nn

A = dict(dtype="float16", mode="no_grad")
B = dict(dtype="float16", mode="no_grad")


class Depth(nn.Module):
    def __init__(self, corners):
        super().__init__()
        self.down, self.middle = nn.Conv2d(3, 12, 4, 4), nn.Conv2d(12, 12, 3, padding=1)
        self.head, self.corners = nn.Conv2d(15, 1, 3, padding=1), corners

    def forward(self, image):
        coarse = F.elu(self.middle(F.elu(self.down(image))))
        fine = F.interpolate(coarse, scale_factor=4, mode="bilinear", align_corners=self.corners)  # culprit
        return {"depth": F.softplus(self.head(torch.cat([fine, image], 1)))}


def build():
    torch.manual_seed(6)
    a, b, image = Depth(True), Depth(False), torch.rand(1, 3, 24, 24)
    b.load_state_dict(a.state_dict())
    return (a, (image,)), (b, (image,))


TRUTH = dict(verdict="differs", cause="logic", modules=[])

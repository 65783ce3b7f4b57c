"""float16 shadow weights never move at a rate of 0.0001.

After the report d8ahazard/sd_dreambooth_extension#1415.
"""
import torch
from torch import nn

CHECK = "update-rounds-away"
SETTINGS = dict(dtype="float16", mode="no_grad", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    stored = torch.float32 if fixed else torch.float16
    unet = nn.Conv2d(8, 8, 3).half()
    shadows = [(p.detach() * 1.05).to(stored) for p in unet.parameters()]
    def run():
        for shadow, p in zip(shadows, unet.parameters()):
            shadow.sub_((1 - 0.9999) * (shadow - p))  # culprit
    return run, ()

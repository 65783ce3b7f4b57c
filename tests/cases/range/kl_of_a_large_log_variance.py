"""A log-variance is clamped to 20, whose exponential is beyond float16."""
import torch
from torch import nn

CHECK = "overflow"
SETTINGS = dict(dtype="float16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(6, 4)
    def run(x):
        mean, log_variance = fc(x).chunk(2, -1)
        log_variance = log_variance.clamp(-30, 20)
        variance = (log_variance.float() if fixed else log_variance).exp()  # culprit
        return (mean**2 + variance - log_variance).mean().log()
    return run, (torch.randn(30, 6) * 12,)

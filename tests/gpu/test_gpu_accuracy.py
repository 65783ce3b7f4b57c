import pytest
import torch
from torch import nn

import ampexplore as ax


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_accuracy_and_repair_with_dropout():
    model = nn.Sequential(nn.Linear(64, 256), nn.Dropout(0.3), nn.GELU(), nn.Linear(256, 64)).cuda()
    x = torch.randn(128, 64, device="cuda")
    table = ax.capture(model, x, dtype="bf16").accuracy()
    assert table.attrs["rel_error"] < 0.02 and table.attrs["grad_error"] < 0.05
    assert table.attrs["share_sum"] == pytest.approx(1, abs=0.02)
    model[3].weight.data *= 3e5
    fix = ax.capture(model, x, dtype="fp16", mode="no_grad").repair()
    assert fix.ok and [site.module for site in fix.sites] == ["3"]

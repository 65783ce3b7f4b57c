"""Telling whether the weights have changed, on a device."""

import warnings

import pytest
import torch
from torch import nn

import ampexplore as ax


def test_comparing_all_weights_waits_for_the_device_once():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(5))).cuda()
    program = ax.capture(model, torch.ones(4, device="cuda"))._captured.program
    model[3].bias.data.add_(1)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as waits, pytest.raises(ax.StaleCapture, match=r"^3\.bias has"):
            warnings.simplefilter("always")
            program.check_fresh()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) == 1

"""What `cost()` and the notes say where the CPU is another device."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ampexplore as ax


def test_a_product_in_another_devices_region_is_said_to_be():
    def in_cpu_region(x):
        with torch.autocast("cpu", torch.bfloat16):
            return x @ x

    def said(fn, **options):
        run = ax.capture(fn, torch.randn(8, 8, device="cuda"), mode="no_grad", **options)
        return next(finding.message for finding in run.findings if finding.check == "float32-matmul")

    assert "autocast is on for cpu there, and its operands are on cuda" in said(in_cpu_region, autocast=False)
    assert "autocast is on for cuda there, and its operands are on cpu" in said(lambda x: x.cpu() @ x.cpu())


def test_the_region_that_a_checkpoint_opens_for_the_cpu_has_no_note():
    linear, x = nn.Linear(8, 8).cuda(), torch.randn(4, 8, device="cuda")
    run = ax.capture(lambda x: checkpoint(linear, x, use_reentrant=False), x)
    assert "does nothing" not in str(run.notes())


def test_what_is_saved_on_the_cpu_is_left_out_and_named():
    def step(x):
        with torch.autograd.graph.save_on_cpu():
            return x.tanh()

    cost = ax.capture(step, torch.randn(16, 16, device="cuda", requires_grad=True)).cost()
    assert cost.attrs["saved_bytes"] == 0 and "have moved to the CPU" in " ".join(cost.attrs["notes"])

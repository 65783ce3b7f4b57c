"""`check_op` on the virtual GPU."""

import sys

import pytest
import torch
from helpers import TESTS

import ampexplore as ax

sys.path.append(str(TESTS / "ops"))


def test_an_op_is_checked_on_its_own_device_under_that_devices_autocast():
    class Project(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            assert x.is_cuda
            ctx.save_for_backward(x, w)
            return x @ w.T

        @staticmethod
        def backward(ctx, dy):
            x, w = ctx.saved_tensors
            return dy @ w, dy.T @ x

    example = [torch.randn(shape, device="cuda", requires_grad=True) for shape in ((4, 8), (6, 8))]
    check = ax.check_op(Project, example, reference=torch.nn.functional.linear, compiled=False)
    assert [finding.check for finding in check.findings] == ["op-autocast"]
    assert 'torch.autocast("cuda"' in check.findings[0].code and "refused" not in set(check.table().outcome)


@pytest.mark.slow
def test_no_false_alarm_on_torchs_operators():
    from op_infos import assert_no_false_alarm

    assert assert_no_false_alarm("cuda", every=2) >= 100

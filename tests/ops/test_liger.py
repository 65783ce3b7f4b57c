"""Liger's kernels under Triton's interpreter. test_cases.py starts the process. Plain torch confirms each finding."""

import os

import pytest
import torch
import torch.nn.functional as F
from op_cases import alarms, run_code

import ampexplore as ax

pytestmark = pytest.mark.slow


def half(*shape):
    return torch.randn(shape).half().requires_grad_()


def rms_norm(x, w):
    wide = x.float()
    return w * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rope(q, k, cos, sin):
    def turned(x):
        first, second = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

    return turned(q), turned(k)


def rope_example():
    angles = (torch.arange(5)[:, None] * 1e4 ** -(torch.arange(8) / 8)).repeat(1, 1, 2)
    return half(2, 4, 5, 16), half(2, 3, 5, 16), angles.cos().half(), angles.sin().half()


def kernels():
    """Each with its reference, its example, and the checks that are true of it."""
    import liger_kernel.transformers.functional as liger
    import triton.language as tl
    from liger_kernel.ops import layer_norm
    from liger_kernel.ops import rms_norm as rms
    from liger_kernel.ops.relu_squared import LigerReLUSquaredFunction

    # They take it from libdevice, which the interpreter lacks. It replaces `tl.rsqrt` only while a kernel runs.
    rms.rsqrt = layer_norm.rsqrt = lambda x: tl.rsqrt(x)
    labels = torch.randint(40, (6,))
    return {
        "rms_norm": (
            lambda x, w: liger.liger_rms_norm(x, w, 1e-6),
            rms_norm,
            (half(4, 32), half(32)),
            {"op-overwrites"},
        ),
        "layer_norm": (
            lambda x, w, b: liger.liger_layer_norm(x, w, b, 1e-5),
            lambda x, w, b: F.layer_norm(x, x.shape[-1:], w, b),
            (half(4, 32), half(32), half(32)),
            set(),
        ),
        "softmax": (lambda x: liger.liger_softmax(x), lambda x: x.softmax(-1), (half(4, 32),), set()),
        "relu_squared": (
            lambda x: LigerReLUSquaredFunction.apply(x),
            lambda x: x.relu().square(),
            (half(4, 32),),
            set(),
        ),
        "cross_entropy": (
            lambda x, labels: liger.liger_cross_entropy(x, labels),
            F.cross_entropy,
            (half(6, 40), labels),
            {"op-overwrites", "op-layout"},
        ),
        "kl_div": (
            lambda x, target: liger.liger_kl_div(x, target, reduction="batchmean"),
            lambda x, target: F.kl_div(x, target, reduction="batchmean"),
            (half(4, 32).log_softmax(-1).detach().requires_grad_(), torch.randn(4, 32).softmax(-1).half()),
            set(),
        ),
        "rope": (lambda q, k, cos, sin: liger.liger_rope(q, k, cos, sin), rope, rope_example(), {"op-overwrites"}),
    }


class TestInterpreted:
    __test__ = os.environ.get("TRITON_INTERPRET") == "1"

    @pytest.mark.parametrize("name", "rms_norm layer_norm softmax relu_squared cross_entropy kl_div rope".split())
    def test_a_kernel_of_ligers(self, name):
        op, reference, example, true_checks = kernels()[name]
        check = ax.check_op(op, example, reference=reference)
        assert {finding.check for finding in alarms(check)} <= true_checks  # A later release may have mended some.
        assert check.findings.complete and (check.table().outcome == "right").sum() > 30
        for finding in alarms(check):
            copies = [tensor.detach().clone() for tensor in example]
            names = dict(zip(op.__code__.co_varnames, copies, strict=False))
            with pytest.raises(AssertionError):
                run_code(finding, op=op, reference=reference, rms_norm=rms_norm, rope=rope, **names)

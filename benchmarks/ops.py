"""What `ax.check_op` costs: in calls of the op, and in the CPU time of those calls and the reference's."""

from __future__ import annotations

import os
import runpy
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F

import ampexplore as ax
from ampexplore.ops.calling import OneCall


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        rstd = (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        ctx.save_for_backward(x, w, rstd)
        return (x * rstd * w).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x, w, rstd = ctx.saved_tensors
        unit, scaled = x * rstd, dy.float() * w
        return (scaled - unit * (scaled * unit).mean(-1, keepdim=True)) * rstd, (dy * unit).sum(0)


class LinearGelu(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
    def forward(ctx: Any, x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        hidden = x.float() @ w.float().T
        ctx.save_for_backward(x, w, hidden)
        return F.gelu(hidden).to(x.dtype)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x, w, hidden = ctx.saved_tensors
        d = torch.ops.aten.gelu_backward(dy.float(), hidden)
        return d @ w.float(), d.T @ x.float()


def _rms_norm(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    wide = x.float()
    return w * (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def _linear_gelu(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return F.gelu(F.linear(x.float(), w.float())).to(x.dtype)


def _plain_seconds(fn: Callable[..., Any], condition: Any, tensors: dict[str, torch.Tensor]) -> float:
    """One call of a check, made again in plain torch."""
    operands = condition.example.operands
    given = [tensor.detach().requires_grad_(condition.needs_grad(operands[name])) for name, tensor in tensors.items()]
    dtype = getattr(torch, condition.autocast or "bfloat16")
    start = time.process_time()
    with torch.set_grad_enabled(condition.mode == "train"), torch.autocast("cpu", dtype, bool(condition.autocast)):
        out = fn(*given)
    if out.requires_grad:
        torch.autograd.grad(out, [tensor for tensor in given if tensor.requires_grad], out.detach())
    return time.process_time() - start


def _cost(
    op: Any,
    reference: Callable[..., Any],
    *shapes: tuple[int, ...],
    dtype: torch.dtype = torch.bfloat16,
    rounds: int = 3,
) -> str:
    torch.manual_seed(0)
    example = tuple(torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes)
    calls, run = [], OneCall.run

    def noting(call: OneCall, tensors: dict[str, torch.Tensor], *args: Any) -> Any:
        calls.append((call._fn, call._condition, tensors))
        return run(call, tensors, *args)

    with mock.patch.object(OneCall, "run", noting):
        check = ax.check_op(op, example, reference=reference)
    calls = [call for call in calls if not call[1].backend]
    ratios = []
    for _ in range(rounds):
        start = time.process_time()
        ax.check_op(op, example, reference=reference, compiled=False)
        ratios.append((time.process_time() - start) / sum(_plain_seconds(*call) for call in calls))
    assert check.ok, check
    return f"{check.calls} calls, {statistics.median(ratios):.1f}x"


def _cost_of_kernel() -> str:
    """In a process of its own, since Triton picks its interpreter when it is imported."""
    command = [sys.executable, "-m", "benchmarks.ops"]
    done = subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True, check=True
    )
    return done.stdout.strip()


def check_op() -> str:
    return (
        f"Triton's layer norm of 4 x 64, interpreted: {_cost_of_kernel()}; "
        f"linear and GELU of 128 x 256 x 512: {_cost(LinearGelu, _linear_gelu, (128, 256), (512, 256))}; "
        f"RMS norm of 256 x 1024: {_cost(RMSNorm, _rms_norm, (256, 1024), (1024,))}; "
        f"RMS norm of 8 x 64: {_cost(RMSNorm, _rms_norm, (8, 64), (64,))} (aims: 50 calls, 3x)"
    )


BENCHMARKS = {"check_op": check_op}

if __name__ == "__main__":
    case = runpy.run_path(str(Path(__file__).parent.parent / "tests" / "ops" / "cases" / "tail_layer_norm.py"))
    print(_cost(case["fixed"], case["reference"], (4, 64), (64,), (64,), dtype=torch.float16, rounds=1))

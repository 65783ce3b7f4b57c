"""Runs the fake kernel of a custom op, and compares its results with the real kernel's."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import torch

from ...model.dtypes import name_of
from ...model.finding import WrongFake
from ...model.graph import Site
from ...model.recording import Recording
from ...runtime.internals import frames
from ...runtime.internals.custom_ops import fake_kernel_of
from ...runtime.internals.dispatcher import AUTOCAST_KEYS, keys_off
from ...runtime.internals.ops import tensors_among
from ...runtime.internals.storage import is_dense
from ..eager.arguments import arguments_of
from ..eager.specs import Invocation, blank, dtypes_in, fake_mode, quiet


class FakeMismatch(NamedTuple):
    """The fake kernel of the custom `op`, at `site`, gives what is `described`."""

    op: str
    described: str
    site: Site | None


def wrong_fakes(recording: Recording) -> list[WrongFake]:
    """The custom ops of the eager stage whose fake kernels give other dtypes."""
    found, seen = [], set()
    for node, call in {} if recording.settings.fake else arguments_of(recording).operators.items():
        real = tuple(value.dtype for value in node.outputs)
        if call and node.id and not node.error and call.key not in seen:
            seen.add(call.key)
            if len(dtypes := dtypes_in(fake_results(call))) == len(real) and dtypes != real:
                found.append(WrongFake(node.id, dtypes, _definition(call.func)))
    frames.add_sources({wrong.site for wrong in found}, recording.sources)
    return found


def fake_results(call: Invocation) -> list[torch.Tensor] | None:
    """None if there is no fake kernel, or if it raises, which compiling reports.

    Autocast has cast the operands already.
    """
    if _definition(call.func) is None:
        return None
    try:
        with quiet(), fake_mode(), torch.no_grad(), keys_off(AUTOCAST_KEYS):
            args, kwargs = call.arguments(blank)
            return tensors_among([call.func(*args, **kwargs)])
    except Exception:
        return None


def fake_mismatch(call: Invocation, fakes: list[torch.Tensor], reals: list[torch.Tensor]) -> FakeMismatch | None:
    """The first difference between what the fake kernel and the real one gave."""
    differences: list[tuple[str, object, object]] = [("{} tensors", len(fakes), len(reals))]
    for index, (fake, real) in enumerate(zip(fakes, reals, strict=False)):
        which = f"result {index} " if len(reals) > 1 else ""
        differences += [
            (which + "the dtype {}", name_of(fake.dtype), name_of(real.dtype)),
            (which + "the shape {}", list(fake.shape), list(real.shape)),
        ]
        if fake.shape == real.shape and is_dense(real) and _steps(fake) != _steps(real):
            differences.append((which + "the strides {}", list(fake.stride()), list(real.stride())))
    for what, fake_has, real_has in differences:
        if fake_has != real_has:
            described = f"{what.format(fake_has)}, where the real kernel gives {real_has}"
            return FakeMismatch(call.func.name(), described, _definition(call.func))
    return None


def _steps(tensor: torch.Tensor) -> list[int]:
    """The strides that matter. No step is ever taken along a dimension of size 1."""
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and tensor.numel()]


def _definition(op: Any) -> Site | None:
    """The last line of the function that was registered, which returns the result."""
    function = fake_kernel_of(op.name())
    code = getattr(inspect.unwrap(function), "__code__", None) if function else None
    return code and Site(code.co_filename, max(line or 0 for *_, line in code.co_lines()))

"""Reads autocast's lists from the installed torch, for any device, present or not.

Each op that has an autocast kernel is called on probe tensors that claim to be on the device.
What the kernel passes on tells which list the op is on.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from ..internals.dispatcher import autocast_key, find_op, ops_with_kernel
from ..internals.modes import PLAIN_TORCH_FUNCTION, dispatch_modes_off, torch_function_off
from ..internals.ops import Args, Kwargs, schema_of, tensors_among
from ..internals.tensors import claiming_device

LOWER, FLOAT32, PROMOTE, BANNED = "lower_precision", "float32", "promote", "banned"
SET_DTYPE, APPEND_DTYPE, OWN_RULE = "float32_set_dtype", "float32_append_dtype", "own_rule"


@dataclass(slots=True, frozen=True)
class Policy:
    """One op's list.

    `detail` is the overload that an append-dtype op is sent to, a banned op's message, or the one
    dtype that an op with its own rule casts to.
    """

    name: str
    detail: Any = None


_torch_policies: dict[tuple[str, str], Policy] = {}


def cast_lists(device: str) -> dict[str, Policy]:
    """The policy of each of torch's own ops that a device's autocast handles, by qualified name."""
    names = ops_with_kernel(autocast_key(device))
    names = sorted(name for name in names if name.startswith("aten::"))
    for name in names:
        if (device, name) not in _torch_policies:
            _torch_policies[device, name] = _probe(find_op(name), device)
    return {name: _torch_policies[device, name] for name in names}


def custom_rules(device: str) -> dict[str, Policy]:
    """The same for other ops, such as those given to `register_autocast`. They come and go, so are not cached."""
    names = ops_with_kernel(autocast_key(device))
    return {name: _probe_custom(name, device) for name in sorted(names) if not name.startswith("aten::")}


def unlisted_rules(device: str) -> dict[str, Policy]:
    """CUDA's rule for RNNs is on cuDNN's op, which the CPU never reaches. It is float16 in any region."""
    if device != "cuda" or not torch.backends.cudnn.enabled:
        return {}
    layers = ("lstm", "gru", "rnn_tanh", "rnn_relu")
    return {f"aten::{name}.{form}": Policy(OWN_RULE, torch.float16) for name in layers for form in ("input", "data")}


class _PassedOn(Exception):
    def __init__(self, op: Any, args: Args, kwargs: Kwargs) -> None:
        self.op = op
        self.tensors = [tensor.dtype for tensor in tensors_among(args, kwargs.values())]
        self.dtypes = [a for a in (*args, *kwargs.values()) if isinstance(a, torch.dtype)]


class _Probe(torch.Tensor):
    """A tensor with no data that can be cast, and stops the first other op that it meets."""

    claimed: torch.device
    __torch_function__ = PLAIN_TORCH_FUNCTION

    @staticmethod
    def on(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        meta = torch.empty(2, 2, dtype=dtype, device="meta")
        tensor = claiming_device(_Probe, meta, device)
        tensor.claimed = device
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.prim.device.default:
            return args[0].claimed
        if func is torch.ops.aten.to.dtype:
            return cls.on(args[0].claimed, args[1])
        raise _PassedOn(func, args, kwargs or {})


def _probe(op: Any, device: str) -> Policy:
    half, full = torch.float16, torch.float32
    try:
        from_half = _pass_through(op, device, half, half)
    except RuntimeError as refusal:
        # A rule that looks at its other arguments, as cuDNN's does, refuses the dummies.
        return Policy(BANNED, str(refusal)) if "unsafe to autocast" in str(refusal) else Policy(OWN_RULE)
    if from_half.op is not op:
        return Policy(APPEND_DTYPE, from_half.op)
    if full in from_half.dtypes:
        return Policy(SET_DTYPE)
    if full in from_half.tensors:
        return Policy(FLOAT32)
    if half in _pass_through(op, device, full, full).tensors:
        return Policy(LOWER)
    return Policy(OWN_RULE if half in _pass_through(op, device, half, full).tensors[1:] else PROMOTE)


def _probe_custom(name: str, device: str) -> Policy:
    half, brain, full = torch.float16, torch.bfloat16, torch.float32
    try:
        op = find_op(name)
        trials = [_pass_through(op, device, *dtypes) for dtypes in ((full, full), (full, full, brain), (half, half))]
    except Exception:  # Anyone's code, on dummy arguments.
        return Policy(OWN_RULE)
    results = [set(trial.tensors) if trial.op is op else set() for trial in trials]
    if results == [{half}, {brain}, {half}]:
        return Policy(LOWER)
    if len(results[0]) == 1 and results[0] == results[1] == results[2]:
        return Policy(FLOAT32) if results[0] == {full} else Policy(OWN_RULE, results[0].pop())
    return Policy(OWN_RULE)


def _pass_through(
    op: Any, device: str, first: torch.dtype, rest: torch.dtype, region: torch.dtype = torch.float16
) -> _PassedOn:
    """Call `op` under autocast with one tensor of dtype `first` and the others `rest`."""
    upcoming = [first]

    def dummy(kind: Any) -> Any:
        if isinstance(kind, torch.TensorType):
            return _Probe.on(torch.device(device, 0), upcoming.pop() if upcoming else rest)
        if isinstance(kind, torch.ListType):
            return [dummy(kind.getElementType()) for _ in range(2)]
        return {"int": 1, "SymInt": 1, "float": 1.0, "number": 1, "bool": False, "str": ""}.get(str(kind))

    before = torch.get_autocast_dtype(device)
    # Under inference mode composite ops reach the probe whole. The guard restores autocast's flag.
    with torch_function_off(), dispatch_modes_off(), torch.inference_mode():
        required = [a for a in schema_of(op).arguments if not a.has_default_value()]
        args = [dummy(a.type) for a in required if not a.kwarg_only]
        kwargs = {a.name: dummy(a.type) for a in required if a.kwarg_only}
        try:
            torch.set_autocast_enabled(device, True)
            torch.set_autocast_dtype(device, region)
            op(*args, **kwargs)
        except _PassedOn as passed:
            return passed.with_traceback(None)
        finally:
            torch.set_autocast_dtype(device, before)
    raise AssertionError(f"{op} returned without meeting its arguments")

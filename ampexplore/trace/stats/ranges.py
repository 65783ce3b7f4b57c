"""Measures tensors while the code runs, and gives the numbers to their Values when it has ended."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from typing import Any

import torch

from ...model.dtypes import FLOAT16_MAX, FORMATS, rounded
from ...model.evidence import Special
from ...model.graph import Value
from ..internals.compat import C
from ..internals.dispatcher import unobserved
from ..internals.storage import is_dense
from .aten import FLOATS
from .rows import DeviceRows, Row, row_now
from .sample import cpu_positions, in_memory_order, typical_of

_REDUCIBLE = FLOATS | {torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool}
_WIDENINGS = frozenset([("float16", "float32"), ("bfloat16", "float32"), ("float32", "float64")])
# Between these magnitudes, a cast from float32 neither overflows nor flushes the tensor as a whole.
_SAFE_MAGNITUDES = {"float16": (1e-2, FLOAT16_MAX), "bfloat16": (1e-30, 1e38)}
_BATCH = 1024  # Samples that may wait before they are reduced to a number each.

# low, high, nonfinite, typical, special. Values with the same elements share one such list.
_Numbers = list[Any]


class Ranges:
    """No Value has a number before `fetch`, on any device, so nothing can depend on one during the run.

    An accelerator's numbers wait there, since reading one would stall it. For a CPU tensor, which
    costs nothing to read, this class takes shortcuts that give the same numbers.

    After `fetch`:
    - `specials`: the worst that each non-finite value holds.
    - `moved`: for each cast to half precision that changed whole numbers, by how much at most.
    - `zeros`: the counts that `count_zeros` was asked for.
    - `lost`: a device had stopped answering, so the last values have no numbers.
    """

    def __init__(self, device: str) -> None:
        self.specials: dict[Value, Special] = {}
        self.moved: dict[Value, float] = {}
        self.zeros: dict[str, int] = {}
        self.lost = False
        self._has_shortcuts = os.environ.get("AMPEXPLORE_ACCELERATOR_PATH") != "1"  # For tests.
        self._numbers: dict[Value, _Numbers] = {}
        self._rows = DeviceRows()
        self._tickets: list[tuple[int, Value]] = []
        self._zero_tickets: dict[str, int] = {}
        self._samples: dict[torch.dtype, list[tuple[_Numbers, torch.Tensor]]] = defaultdict(list)
        self._flushed: dict[Value, int] = {}
        self._narrowed: list[tuple[Value, Value]] = []
        if device != "cpu" or not self._has_shortcuts:
            with unobserved():
                self._rows.prepare(torch.device(device))

    def has(self, value: Value) -> bool:
        return value in self._numbers

    def share(self, source: Value, value: Value) -> None:
        """Give a value the numbers of another that has the same elements."""
        if (numbers := self._numbers.get(source)) is not None:
            self._numbers[value] = numbers

    def measure(self, tensor: torch.Tensor, value: Value) -> None:
        """For any tensor, under any mode."""
        if has_plain_values(tensor):
            with C._DisableTorchDispatch():
                self.measure_plain(tensor, value)

    def measure_plain(self, tensor: torch.Tensor, value: Value, source: torch.Tensor | None = None) -> None:
        """The caller knows that `has_plain_values` holds, and that no mode is active."""
        if 0 in value.shape:
            self._numbers[value] = [None, None, 0, None, None]
        elif self._has_shortcuts and value.device == "cpu":
            self._measure_now(tensor, value)
        elif (ticket := self._rows.measure(tensor, source)) is not None:
            self._numbers[value] = [None] * 5
            self._tickets.append((ticket, value))

    def measure_copy(self, source: torch.Tensor, before: Value, tensor: torch.Tensor, value: Value) -> None:
        """The same for the result of `clone` or of a cast, whose numbers often follow from its operand's."""
        known = self._numbers.get(before)
        if known is None:
            self.measure_plain(tensor, value)
        elif before.dtype == value.dtype or (before.dtype, value.dtype) in _WIDENINGS:
            self._numbers[value] = known
        elif value.dtype not in _SAFE_MAGNITUDES or 0 in value.shape:
            self.measure_plain(tensor, value)
        else:
            self._narrowed.append((before, value))
            if self._has_shortcuts and before.device == value.device == "cpu":
                self._narrow_now(source, before, tensor, value)
            else:
                self.measure_plain(tensor, value, source)

    def count_zeros(self, tensor: torch.Tensor, key: str) -> None:
        if has_plain_values(tensor) and tensor.numel():
            with C._DisableTorchDispatch():
                if (ticket := self._rows.measure(tensor, count_zeros=True)) is not None:
                    self._zero_tickets[key] = ticket

    def send(self, device: torch.device) -> None:
        """Start copying the numbers so far to the host, where they outlast a device-side assert."""
        if self._tickets:
            with C._DisableTorchDispatch():
                self._rows.send(device)

    def fetch(self) -> None:
        with C._DisableTorchDispatch():
            rows = self._rows.fetch()
            for samples in self._samples.values():
                _reduce(samples)
        self.lost = self._rows.lost
        for ticket, value in self._tickets:
            if row := rows[ticket]:
                self._keep(row, value)
        counted = ((key, rows[ticket]) for key, ticket in self._zero_tickets.items())
        self.zeros = {key: row.zeros for key, row in counted if row and row.zeros is not None}
        for before, value in self._narrowed:
            known, numbers = self._numbers[before], self._numbers.get(value)
            if numbers and _rounds_safely(known, before, value):
                numbers[3] = known[3]
            if numbers and value.dtype == "float16" and before.dtype.startswith(("float", "bfloat")):
                value.flushed = self._flushed.get(value)
            if value in self.moved and (not numbers or numbers[2] or not _may_merge_whole_numbers(known, value)):
                del self.moved[value]
        for value, (value.low, value.high, value.nonfinite, value.typical, special) in self._numbers.items():
            if special:
                self.specials[value] = special

    def _keep(self, row: Row, value: Value) -> None:
        self._numbers.setdefault(value, [])[:] = row.low, row.high, row.nonfinite, row.typical, row.special
        if row.flushed is not None:
            self._flushed[value] = row.flushed
        if row.moved:
            self.moved[value] = row.moved

    def _measure_now(self, tensor: torch.Tensor, value: Value) -> None:
        """If the extremes are finite, so is all the rest."""
        dtype = tensor.dtype
        if dtype not in _REDUCIBLE:
            if row := row_now(tensor):
                self._keep(row, value)
            return
        ordered = tensor if tensor.is_contiguous() else in_memory_order(tensor)
        least, greatest = (ordered.view(torch.uint8) if dtype is torch.bool else ordered).aminmax()
        # `tolist` is quicker than `item`, and the sum makes a float of an integer and 0.0 of -0.0.
        low, high = least.tolist() + 0.0, greatest.tolist() + 0.0  # type: ignore[operator]
        is_finite = -math.inf < low <= high < math.inf
        numbers = [low, high, 0, None, None] if is_finite else _with_nonfinite(ordered, tensor.numel(), high)
        self._numbers[value] = numbers
        if dtype in FLOATS:
            samples = self._samples[dtype]
            samples.append((numbers, ordered.take(cpu_positions(ordered.numel()))))
            if len(samples) >= _BATCH:
                _reduce(samples)

    def _narrow_now(self, source: torch.Tensor, before: Value, tensor: torch.Tensor, value: Value) -> None:
        """Rounding keeps order, so the extremes of a cast are mostly the rounded extremes of its operand."""
        known = self._numbers[before]
        if _may_merge_whole_numbers(known, value) and (row := row_now(tensor, source)):
            self._keep(row, value)
            return
        if _rounds_safely(known, before, value):
            self._numbers[value] = [rounded(known[0], value.dtype), rounded(known[1], value.dtype), 0, None, None]
        else:
            self._measure_now(tensor, value)
        if value.dtype == "float16" and source.dtype in FLOATS:
            self._flushed[value] = int(source.count_nonzero() - tensor.count_nonzero())


def _with_nonfinite(ordered: torch.Tensor, elements: int, top: float) -> _Numbers:
    """`top` is the greatest element, which is NaN if there is one."""
    inf = math.inf
    filled = ordered.nan_to_num(inf, inf, inf)
    low, count = filled.amin().item(), int((filled == inf).count_nonzero()) * (elements // ordered.numel())
    high = top if top < inf else filled.nan_to_num_(posinf=-inf).amax().item()
    ends = [low + 0.0, high + 0.0] if low <= high else [None, None]
    return [*ends, count, None, "-inf" if top < inf else "+inf" if top == inf else "nan"]


def _rounds_safely(known: _Numbers, before: Value, value: Value) -> bool:
    least, greatest = _SAFE_MAGNITUDES[value.dtype]
    return before.dtype == "float32" and known[2] == 0 and bool(least < max(-known[0], known[1]) < greatest)


def _may_merge_whole_numbers(known: _Numbers, value: Value) -> bool:
    low, high = known[:2]
    if low is None or not FORMATS[value.dtype].exact_up_to < max(-low, high) < 2**24:
        return False
    return bool(low % 1 == high % 1 == 0)


def _reduce(samples: list[tuple[_Numbers, torch.Tensor]]) -> None:
    if samples:
        for (numbers, _), typical in zip(samples, typical_of(torch.stack([s for _, s in samples])), strict=True):
            numbers[3] = typical
        samples.clear()


def has_plain_values(tensor: torch.Tensor) -> bool:
    # FSDP frees the memory under its tensors.
    return is_of_plain_kind(tensor) and (tensor.untyped_storage().nbytes() > 0 or tensor.numel() == 0)


def is_of_plain_kind(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and not (
        tensor.is_meta
        or tensor.is_quantized
        or tensor.is_neg()
        or tensor._is_zerotensor()
        or C._functorch.is_functorch_wrapped_tensor(tensor)
        or C._functorch.is_legacy_batchedtensor(tensor)
    )

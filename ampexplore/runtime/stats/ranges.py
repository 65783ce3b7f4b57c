"""Measures tensors while the code runs, and gives the numbers to their Values when it has ended."""

from __future__ import annotations

import os

import torch

from ...model.dtypes import FLOAT16_MAX, FORMATS, rounded
from ...model.evidence import Special
from ...model.graph import Value
from ..internals.dispatcher import unobserved
from ..internals.modes import torch_dispatch_off
from ..internals.storage import is_dense
from ..internals.tensors import is_zero_tensor
from ..internals.transforms import is_legacy_batched, is_wrapped
from .host import REDUCIBLE, HostRows, Numbers, tensor_of
from .rows import DeviceRows, StatisticsRow, row_now

_WIDENINGS = frozenset([("float16", "float32"), ("bfloat16", "float32"), ("float32", "float64")])
# Between these magnitudes, a cast from float32 neither overflows nor flushes the tensor as a whole.
_SAFE_MAGNITUDES = {"float16": (1e-2, FLOAT16_MAX), "bfloat16": (1e-30, 1e38)}


class Ranges:
    """No Value has a number before `fetch`, on any device, so nothing can depend on one during the run.

    An accelerator's numbers wait there, since reading one would stall it. For a CPU tensor, which
    costs nothing to read, `HostRows` takes shortcuts that give the same numbers.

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
        self._numbers: dict[Value, Numbers] = {}
        self._rows = DeviceRows()
        self._tickets: list[tuple[int, Value]] = []
        self._zero_tickets: dict[str, int] = {}
        self._host = HostRows()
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
            with torch_dispatch_off():
                self.measure_plain(tensor, value)

    def measure_plain(self, tensor: torch.Tensor, value: Value, source: torch.Tensor | None = None) -> None:
        """The caller knows that `has_plain_values` holds, and that no mode is active."""
        if 0 in value.shape:
            self._numbers[value] = [None, None, 0, None, None]
        elif self._has_shortcuts and value.device == "cpu" and tensor.dtype in REDUCIBLE:
            self._numbers[value] = self._host.measure(tensor)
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
            if self._has_shortcuts and before.device == value.device == "cpu" and source.dtype in REDUCIBLE:
                self._narrow_on_host(source, before, tensor, value)
            else:
                self.measure_plain(tensor, value, source)

    def count_zeros(self, tensor: torch.Tensor, key: str) -> None:
        if has_plain_values(tensor) and tensor.numel():
            with torch_dispatch_off():
                if (ticket := self._rows.measure(tensor, count_zeros=True)) is not None:
                    self._zero_tickets[key] = ticket

    def send(self, device: torch.device) -> None:
        """Start copying the numbers so far to the host, where they outlast a device-side assert."""
        if self._tickets:
            with torch_dispatch_off():
                self._rows.send(device)

    def fetch(self) -> None:
        with torch_dispatch_off():
            rows = self._rows.fetch()
            self._host.flush()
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

    def _keep(self, row: StatisticsRow, value: Value) -> None:
        self._numbers.setdefault(value, [])[:] = row.low, row.high, row.nonfinite, row.typical, row.special
        if row.flushed is not None:
            self._flushed[value] = row.flushed
        if row.moved:
            self.moved[value] = row.moved

    def _narrow_on_host(self, source: torch.Tensor, before: Value, tensor: torch.Tensor, value: Value) -> None:
        """Rounding keeps order, so the extremes of a cast are mostly the rounded extremes of its operand."""
        numbers = self._numbers[value] = []
        dtypes, data = (source.dtype, tensor.dtype), self._host.copy_if_small(source)

        def follow(given: tuple[torch.Tensor, torch.Tensor] | None = None) -> None:
            known = self._numbers[before]
            follows = _rounds_safely(known, before, value) and not _may_merge_whole_numbers(known, value)
            if follows:
                numbers[:] = rounded(known[0], value.dtype), rounded(known[1], value.dtype), 0, None, None
                if value.dtype != "float16":
                    return
            old, new = given or ((copy := tensor_of([data or b""], dtypes[0])), copy.to(dtypes[1]))
            if _may_merge_whole_numbers(known, value) and (row := row_now(new, old)):
                self._keep(row, value)
            elif not follows:
                self._host.measure_now(new, numbers)
            self._flushed[value] = int(old.count_nonzero() - new.count_nonzero())

        if data:
            self._host.after_flush(follow)
        else:
            if not self._numbers[before]:
                self._host.flush()
            follow((source, tensor))


def _rounds_safely(known: Numbers, before: Value, value: Value) -> bool:
    least, greatest = _SAFE_MAGNITUDES[value.dtype]
    if before.dtype != "float32" or known[2] != 0:
        return False
    return bool((size := max(-known[0], known[1])) == 0 or least < size < greatest)


def _may_merge_whole_numbers(known: Numbers, value: Value) -> bool:
    low, high = known[:2]
    if low is None or not FORMATS[value.dtype].exact_up_to < max(-low, high) < 2**24:
        return False
    return bool(low % 1 == high % 1 == 0)


def has_plain_values(tensor: torch.Tensor) -> bool:
    # FSDP frees the memory under its tensors.
    return is_of_plain_kind(tensor) and (tensor.untyped_storage().nbytes() > 0 or tensor.numel() == 0)


def is_of_plain_kind(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and not (
        tensor.is_meta
        or tensor.is_quantized
        or tensor.is_neg()
        or is_zero_tensor(tensor)
        or is_wrapped(tensor)
        or is_legacy_batched(tensor)
    )

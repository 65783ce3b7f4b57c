"""Notices a kernel that takes float32 memory for half precision, and does not refuse it.

Such a kernel writes two bytes for each element, so it changes only the first half of a float32 tensor.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ..model.graph import Site
from ..recorder.eager.calls import call_name
from ..runtime.internals.dispatcher import unobserved
from ..runtime.internals.ops import Args, Kwargs, tensors_among
from ..runtime.internals.tensors import version_if_counted
from ..runtime.memory.host import read_later
from ..runtime.stats.ranges import has_plain_values
from .plan import Format
from .sites import line_here

_UNWRITTEN = 1.2345e-30  # Harmless if it is read.
_SAMPLE = 64
_LEAST_ELEMENTS = 16
_MOST_TENSORS = 32


class _Watched(NamedTuple):
    tensor: torch.Tensor
    version: int | None
    before: torch.Tensor


class KernelWrites:
    """`kernels` are the names of the Functions and ops whose work no mode can see."""

    def __init__(self, kernels: set[str]) -> None:
        self._kernels = kernels
        self._seen: set[Any] = set()  # The kernels, and the lines that take addresses, whose writes were checked.
        self._half_writes: _HalfWrites | None = None
        self._is_in_kernel = False
        self._taking_addresses: set[Site | None] = set()

    def checked(self, run: Format, func: Any, args: Args, kwargs: Kwargs) -> Any:
        """The first call of each kernel is checked, and the first use of the addresses that each line takes."""
        name = call_name(func)
        if name in self._kernels and name not in self._seen and not self._is_in_kernel:
            self._seen.add(name)
            self._is_in_kernel = True
            self._watch(args, kwargs.values())
            try:
                result = run(func, args, kwargs)
            finally:
                self._is_in_kernel = False
            self._check_writes()
            return result
        result = run(func, args, kwargs)
        if "empty" in name and isinstance(result, torch.Tensor):
            _mark_as_unwritten(result)
        if self._is_in_kernel:
            self._watch([result], args if name == "data_ptr" else ())
        elif name == "data_ptr" and (site := line_here()) not in self._seen:
            self._taking_addresses.add(site)
            self._watch(args)
        elif self._half_writes and isinstance(result, torch.Tensor):
            self._seen |= self._taking_addresses
            self._check_writes()
        return result

    def _watch(self, *groups: Any) -> None:
        self._half_writes = self._half_writes or _HalfWrites()
        self._half_writes.watch(tensors_among(*groups))

    def _check_writes(self) -> None:
        half_writes, self._half_writes = self._half_writes, None
        if half_writes:
            half_writes.check()


class _HalfWrites:
    """Watches the tensors of one call of a kernel."""

    def __init__(self) -> None:
        self._watched: dict[int, _Watched] = {}

    def watch(self, tensors: Iterable[torch.Tensor]) -> None:
        with unobserved():
            for tensor in filter(_can_tell, tensors):
                if id(tensor) not in self._watched and len(self._watched) < _MOST_TENSORS:
                    self._watched[id(tensor)] = _Watched(tensor, version_if_counted(tensor), _around_the_middle(tensor))

    def check(self) -> None:
        """Raise as the kernel should have, if it has written half precision."""
        with unobserved():
            readings = []
            for tensor, version, before in self._watched.values():
                if version_if_counted(tensor) == version and _can_tell(tensor):  # Else torch's own ops have written it.
                    changed = _around_the_middle(tensor) != before
                    readings.append(read_later(changed[0].float().mean(), changed[1].float().mean()))
        self._watched.clear()
        if any(below > 0.5 and above == 0 for below, above in (read() for read in readings)):
            raise RuntimeError("a kernel has written half precision into a float32 tensor")


def _mark_as_unwritten(tensor: torch.Tensor) -> None:
    """New memory may still hold what the same kernel wrote in the last run, and then no change would show."""
    with unobserved():
        if _can_tell(tensor):
            tensor.data.fill_(_UNWRITTEN)


def _can_tell(tensor: torch.Tensor) -> bool:
    is_plain = tensor.dtype is torch.float32 and has_plain_values(tensor)
    return is_plain and tensor.is_contiguous() and tensor.numel() >= _LEAST_ELEMENTS


def _around_the_middle(tensor: torch.Tensor) -> torch.Tensor:
    """The bits of some elements of the first half, and of as many of the second."""
    bits = tensor.detach().reshape(-1).view(torch.int32)
    half = len(bits) // 2
    step = half // _SAMPLE | 1
    return torch.stack([bits[:half:step], bits[-half::step]])

"""The plan with which a search asks what the results would be if some lines did not round."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..model.accuracy import CallSite
from ..model.graph import Site
from ..recorder.eager.calls import call_name
from ..runtime.internals.compat import BACKWARD_CALLS, HALF_DTYPES
from ..runtime.internals.dispatcher import unobserved
from ..runtime.internals.modes import torch_function_off
from ..runtime.internals.ops import Args, Kwargs, tensors_among
from ..runtime.internals.tensors import version_if_counted
from ..runtime.stats.ranges import has_plain_values
from .plan import SitePlan
from .sites import Locator, line_here
from .upcast import full_float32, in_float32, map_arguments, targets, widened, writes_half

_SMALL_LIMITS = ("eps", "resolution", "tiny", "smallest_normal")


class TrialPlan(SitePlan):
    """Its sites run in float32 whatever the dtypes of the weights, so it shows a cause, and is no fix.

    - A later call that refuses a float32 result gets it rounded, as it was in the capture.
    - A write into a half-precision tensor is also kept in float32, where the plan's sites read it back.
    - On the lines `wide_limits`, or on all if that is None, `torch.finfo` gives float32's small constants.
      `limit_lines` are those that have asked for the limits of a half-precision dtype.
    """

    def __init__(self, locator: Locator, sites: Iterable[CallSite], wide_limits: Collection[Site] | None = ()) -> None:
        super().__init__(locator)
        self.concedes, self._wide_limits = True, wide_limits
        self.recorded_sites: Collection[CallSite] = ()
        self.limit_lines: dict[Site, None] = {}
        self._unrounded = WeakIdKeyDictionary()  # A flat float32 twin of each storage that has been written.
        self.widen(sites)

    def widen(self, sites: Iterable[CallSite]) -> None:
        for site in sites:
            self.add(site, self._in_float32)

    def site_of(self, func: Any) -> CallSite | None:
        """A layer of torch's that two lines call is widened only for the line that is asked for."""
        site = super().site_of(func)
        if site and (here := self.locator.locate(call_name(func)).site) != site and here in self.recorded_sites:
            return None
        return site

    def call(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        if site := self.site_of(func):
            return self.sites[site](func, args, kwargs)
        try:
            return func(*args, **kwargs)
        except (RuntimeError, ValueError) as error:
            with torch_function_off():
                dtypes = {tensor.dtype for tensor in tensors_among(args, kwargs.values())}
            half = next((dtype for dtype in HALF_DTYPES if dtype in dtypes), None)
            is_mixed = half is not None and torch.float32 in dtypes
            if not is_mixed or func in BACKWARD_CALLS or isinstance(error, torch.OutOfMemoryError):
                raise
        return self._in_half(func, args, kwargs, half)

    def limits(self, dtype: torch.dtype, stock: Any) -> Any:
        line = line_here()
        if line is not None:
            self.limit_lines[line] = None
        if self._wide_limits is not None and line not in self._wide_limits:
            return stock(dtype)
        own, wide = stock(dtype), stock(torch.float32)
        # The greatest numbers must still fit into the half-precision tensors that they are written to.
        large = {name: getattr(own, name) for name in ("min", "max", "bits", "dtype")}
        return SimpleNamespace(**large, **{name: getattr(wide, name) for name in _SMALL_LIMITS})

    def current(self, tensor: torch.Tensor) -> torch.Tensor:
        twin = self._twin_of(tensor)
        if twin is None:
            return tensor
        with unobserved():  # A call outside the plan may have written there since.
            return torch.where(twin.to(tensor.dtype) == tensor, twin, tensor.float())

    def _in_half(self, func: Any, args: Args, kwargs: Kwargs, dtype: Any) -> Any:
        written = targets(func, args, kwargs)
        if written:  # What is written keeps its dtype, and the other operands follow it.
            dtype = written[0].dtype

        def converted(item: Any) -> Any:
            is_float = isinstance(item, torch.Tensor) and item.dtype in (torch.float32, *HALF_DTYPES)
            return item.to(dtype) if is_float else item

        with torch_function_off():
            args, kwargs = map_arguments(converted, args, kwargs)
        return func(*args, **kwargs)

    def _in_float32(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        with torch_function_off():
            halves = [tensor for tensor in tensors_among(args, kwargs.values()) if tensor.dtype in HALF_DTYPES]
            can_follow = all(map(has_plain_values, halves))
            reads_twin = any(self._twin_of(tensor) is not None for tensor in halves)
        if not can_follow or not (reads_twin or writes_half(func, args, kwargs)):
            return in_float32(func, args, kwargs)
        copies = {id(tensor): self._widened(tensor) for tensor in halves}
        versions = {key: _version(copy) for key, copy in copies.items()}
        wide_func, wide_args, wide_kwargs = widened(func, args, kwargs, lambda tensor: copies.get(id(tensor), tensor))
        with full_float32():
            result = wide_func(*wide_args, **wide_kwargs)
        known_targets = set(map(id, targets(func, args, kwargs)))
        is_fused_update = call_name(func).startswith("_fused_")  # These write their state with no sign of it.
        for tensor in halves:
            copy = copies[id(tensor)]
            if id(tensor) in known_targets or is_fused_update or _version(copy) != versions[id(tensor)]:
                self._write_back(tensor, copy)
                result = tensor if result is copy else result
        return result

    def _widened(self, tensor: torch.Tensor) -> torch.Tensor:
        """A float32 copy that passes gradients on, and has the digits which earlier writes have lost."""
        with torch_function_off():
            copy = tensor.float()
            if self._twin_of(tensor) is not None:
                with unobserved():
                    copy.copy_(self.current(tensor))
        return copy

    def _write_back(self, tensor: torch.Tensor, copy: torch.Tensor) -> None:
        with torch_function_off():
            tensor.copy_(copy)
        with unobserved():
            storage = tensor.untyped_storage()
            if storage not in self._unrounded:
                self._unrounded[storage] = tensor.as_strided([storage.nbytes() // tensor.itemsize], [1], 0).float()
            twin = self._twin_of(tensor)
            assert twin is not None
            twin.copy_(copy)

    def _twin_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        if not self._unrounded or tensor.dtype not in HALF_DTYPES:
            return None
        with unobserved():
            flat = self._unrounded.get(tensor.untyped_storage()) if has_plain_values(tensor) else None
            return None if flat is None else flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _version(tensor: torch.Tensor) -> int | None:
    with torch_function_off():
        return version_if_counted(tensor)

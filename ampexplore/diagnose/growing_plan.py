"""The plan for one run of a search, which adds the float32 sites that the run cannot go on without."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from ..model.accuracy import CallSite
from ..model.dtypes import FLOAT16_MAX
from ..recorder.eager.calls import call_name
from ..rerun.plan import SitePlan
from ..rerun.sites import Locator, in_backward
from ..rerun.upcast import in_float32, writes_half
from ..runtime.internals.compat import HALF_DTYPES
from ..runtime.internals.dispatcher import unobserved
from ..runtime.internals.ops import Args, Kwargs, tensors_among
from ..runtime.internals.transforms import is_in_transform
from ..runtime.stats.distance import is_finite, plain
from .margin import Margin
from .patch_targets import PatchTargets, Reached


class GrowingPlan(SitePlan):
    """Keeps some sites in float32, and adds to them on the spot each call that raises unless it is in float32 too.

    If it `rescues`, it also adds each call that leaves its format's range. One run thus finds all overflows, also those
    that the first would hide behind its NaN. A call that lacks the `margin` counts as leaving the range; the first that
    is not rescued is `tight`.
    """

    def __init__(
        self, locator: Locator, sites: Iterable[CallSite], owners: PatchTargets, rescues: bool, margin: float
    ) -> None:
        super().__init__(locator, sites)
        self.rescued: list[CallSite] = []
        self.reached: Reached = defaultdict(dict)
        self.used: dict[CallSite, None] = {}  # The sites in the order of their first calls.
        self.tight: CallSite | None = None
        self._owners = owners
        self._rescues = rescues
        self._margin = Margin(margin) if margin > 1 else None

    def call(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        result = self._made(func, args, kwargs)
        if self._margin and _can_be_read(func) and self._margin.is_exceeded(func, args, kwargs, result):
            if self._rescues and not (self.site_of(func) or writes_half(func, args, kwargs)):
                self.rescued.append(self._add_here(func))
                return self.call(func, args, kwargs)
            self.tight = self.tight or self.locator.locate(call_name(func)).site
        return result

    def _made(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        if site := self.site_of(func):
            self._note(site, func)
            return in_float32(func, args, kwargs)
        try:
            result = func(*args, **kwargs)
        except (RuntimeError, ValueError) as error:
            if call_name(func) in ("backward", "grad") or isinstance(error, torch.OutOfMemoryError):
                raise
            try:
                result = in_float32(func, args, kwargs)
            except (RuntimeError, ValueError) as second:
                raise (second if isinstance(second, torch.OutOfMemoryError) else error) from None
            self._add_here(func)
            return result
        if self._rescues and self._is_suspect(func, args, kwargs, result):
            wide = in_float32(func, args, kwargs)
            if _count_nonfinite(wide) < _count_nonfinite(result):
                self.rescued.append(self._add_here(func))
                return wide
        return result

    def _add_here(self, func: Any) -> CallSite:
        site = self.locator.locate(call_name(func)).site
        self.add(site, in_float32)
        self._note(site, func)
        return site

    def _note(self, site: CallSite, func: Any) -> None:
        self.used[site] = None
        if owner := self._owners.here():
            self.reached[owner][site] = getattr(func, "__name__", "")

    @staticmethod
    def _is_suspect(func: Any, args: Args, kwargs: Kwargs, result: Any) -> bool:
        """Whether a call has made inf or NaN in half precision, which float32 might avoid."""
        if not _can_be_read(func):
            return False
        with unobserved():
            bad = [plain(t) for t in tensors_among([result]) if t.dtype in HALF_DTYPES and not is_finite(t)]
            if not bad or writes_half(func, args, kwargs):
                return False
            if any(tensor.isnan().any() or (tensor == math.inf).any() for tensor in bad):
                return True
            # A mask that was as low as float16 goes, or lower, may harmlessly become minus infinity.
            floats = [plain(t) for t in tensors_among(args, kwargs.values()) if t.is_floating_point() and t.numel()]
            return all(tensor.min().item() > -FLOAT16_MAX for tensor in floats)


def _can_be_read(func: Any) -> bool:
    """Whether this is a call of forward whose results hold real numbers."""
    return not (in_backward() or is_in_transform() or "empty" in call_name(func))


def _count_nonfinite(result: Any) -> int:
    with unobserved():
        return sum(int((~plain(tensor).isfinite()).sum()) for tensor in tensors_among([result]))

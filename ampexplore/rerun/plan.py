"""Which call sites run in which format."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..model.accuracy import CallSite
from ..recorder.eager.calls import call_name
from ..runtime.internals.function_mode import TransparentFunctionMode
from ..runtime.internals.ops import Args, Kwargs
from .sites import ATTENTION, Locator
from .upcast import in_float32
from .widening import AllInFloat32

Format = Callable[[Any, Args, Kwargs], Any]  # Makes one call of a torch function, in some precision.


class SitePlan:
    """`sites` have formats of their own. All other calls run in the `default`, or without one as captured.

    `concedes`: code that refuses float32 is left as captured. That suits a search for a cause, and not a fix, which the
    user must be able to run.
    """

    def __init__(
        self, locator: Locator, float32_sites: Iterable[CallSite] = (), default: AllInFloat32 | None = None
    ) -> None:
        self.locator, self.default = locator, default
        self.concedes = default is not None and default.is_reference
        self.sites: dict[CallSite, Format] = {}
        self._calls: set[str] = set()
        for site in float32_sites:
            self.add(site, in_float32)

    @property
    def changes_nothing(self) -> bool:
        return type(self) is SitePlan and not self.sites and not self.default

    def add(self, site: CallSite, format: Format) -> None:
        self.sites[site] = format
        self._calls.update((site.call, ATTENTION))

    def call(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        format = self.sites[site] if (site := self.site_of(func)) else self.default
        return format(func, args, kwargs) if format else func(*args, **kwargs)

    def limits(self, dtype: torch.dtype, stock: Any) -> Any:
        """What `torch.finfo` gives for a half-precision dtype. A reference must not share such constants."""
        return stock(self.default.dtype if self.default and self.default.is_reference else dtype)

    def current(self, tensor: torch.Tensor) -> torch.Tensor:
        """The values that the run has left in a tensor of the user's."""
        return self.default.stand_ins.current(tensor) if self.default else tensor

    def site_of(self, func: Any) -> CallSite | None:
        """The one of `sites` that applies to a call that is being made now."""
        if not self.sites or (call := call_name(func)) not in self._calls:
            return None
        location = self.locator.locate(call)
        here = location.site
        if here in self.sites:
            return here
        for site in self.sites:
            if (
                (site.call == here.call or here.call == ATTENTION)
                and (site.module == here.module or location.module_unknown)
                and (site[2:] in (here[2:], self.locator.fallback) or location.in_stock_module)
            ):
                return site
        return None


@contextmanager
def applied_by_line(plan: SitePlan) -> Iterator[None]:
    """Compiled code has no lines, so it runs uncompiled meanwhile."""
    with torch.compiler.set_stance("force_eager"), PlanMode(plan).installed():
        yield


class PlanMode(TransparentFunctionMode):
    """Applies the sites of a plan to the user's own runs."""

    def __init__(self, plan: SitePlan) -> None:
        super().__init__()
        self._plan = plan

    def rewritten(self, func: Any, args: Args, kwargs: Kwargs) -> tuple[Any, Args, Kwargs]:
        site = self._plan.site_of(func)
        return (self._plan.sites[site], (func, args, kwargs), {}) if site else (func, args, kwargs)

"""What mixed precision cost, measured against a float32 run."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from .graph import Call


class CallSite(NamedTuple):
    """All calls of one torch function on one line, within one module."""

    module: str
    call: str
    file: str | None
    line: int | None

    @classmethod
    def of(cls, call: Call) -> CallSite:
        return cls(call.module, call.name, *(call.site or (None, None)))


@dataclass(slots=True)
class SiteError:
    """The errors of one call site, as relative L2 distances. None: it could not be measured.

    - `nodes`: the ids of its eager nodes. `dtype`: the narrowest that its results had.
    - `local_error`: against the same calls on the same inputs in float32.
    - `rel_error`: against the same calls of the float32 run, so with all that came before.
    - `share`: its part of the error of the outputs. `confirmed`: that was measured by running again
      with the site in float32, where the others are first-order estimates.
    - `max_abs`: the largest magnitude of its results in the float32 run.
    - `headroom`: the largest value of `dtype` over `max_abs`; below 1 it overflows.
    - `grad_max_abs`, `grad_flushed`: of its gradient in the float32 run under the capture's loss
      scale, the largest magnitude, and the share of the norm that float16 flushes to zero.
    """

    site: CallSite
    nodes: tuple[str, ...] = ()
    dtype: str = "float32"
    calls: int = 0
    local_error: float | None = None
    rel_error: float | None = None
    share: float | None = None
    confirmed: bool = False
    max_abs: float | None = None
    headroom: float | None = None
    grad_max_abs: float | None = None
    grad_flushed: float | None = None


@dataclass(slots=True)
class GradientError:
    """The gradient of one parameter or input, with the loss scale divided out.

    - `norm`: in the float32 run. `near_zero`: that is only rounding noise, so `rel_error` is
      relative to a typical gradient of this size instead, and NaN if all are noise.
    - `flushed`: the share of that norm in elements that float16 makes zero.
    """

    name: str
    norm: float
    rel_error: float
    near_zero: bool
    flushed: float


class ScaleRange(NamedTuple):
    """The least loss scale at which no gradient underflows float16, and the greatest at which none overflows.

    Both are powers of two. No scale does both where `low` is above `high`.
    """

    low: float
    high: float


@dataclass(slots=True)
class Accuracy:
    """The sites in execution order, and the errors of the whole run.

    - `rel_error`, `grad_error`: over all outputs, and all gradients, together. Infinite where the
      mixed run is inf or NaN and the float32 run is not.
    - `share_sum`: of the first-order shares. The nearer to 1, the more they can be trusted.
    - `parted_at`: the last site that the two runs share, if they take different paths.
    """

    sites: list[SiteError] = field(default_factory=list)
    gradients: list[GradientError] = field(default_factory=list)
    rel_error: float | None = None
    grad_error: float | None = None
    share_sum: float | None = None
    loss_scales: ScaleRange | None = None
    parted_at: CallSite | None = None
    notes: list[str] = field(default_factory=list)

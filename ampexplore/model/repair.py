"""What a search for the call sites to keep in float32 has found."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from .accuracy import CallSite
from .deviation import Deviation

Ending = Literal["healthy", "repaired", "float32 is bad", "no reference", "nothing helps", "out of runs"]
# Pasted code looks through these classes, and defines these functions. Their frames are never a call's site.
MODULE_WRAPPERS = ("OptimizedModule", "DistributedDataParallel", "DataParallel")
PASTED_FRAMES = frozenset(["widen_operand", "in_float32", "run_with_float32_calls", "__torch_function__"])


class Bounds(NamedTuple):
    """What a repair must reach. Where the user gives no tolerance, each result must be within its allowance.

    `slack`: an error that is spread over many lines, and is tolerable, may be this many times its allowance.
    """

    tolerance: float | None = None
    grad_tolerance: float | None = None
    slack: float = 1.0

    def apply_to(self, result: Deviation) -> bool:
        """Whether it is the allowance that counts for this result, and no tolerance of the user's."""
        return (self.tolerance if result.kind in ("output", "row") else self.grad_tolerance) is None


class Errors(NamedTuple):
    """Relative L2 distances from float32, of the worst output and of all gradients together.

    `grad_error` is None where there are no gradients. `raised` names what ended the run.
    `off`: the results that are beyond their allowance. `tight`: a site that lacks the margin that was asked for.
    `batch`: the worst one, where 0 is the capture's own and those of `inputs=` follow.
    """

    rel_error: float
    grad_error: float | None = None
    raised: str | None = None
    off: tuple[Deviation, ...] = ()
    tight: CallSite | None = None
    batch: int = 0

    def excess(self, bounds: Bounds) -> float:
        """The worst error, as a multiple of its bound."""
        if self.raised or self.tight or math.inf in (self.rel_error, self.grad_error):
            return math.inf
        found = [self.rel_error / (bounds.tolerance or math.inf)]
        found.append((self.grad_error or 0.0) / (bounds.grad_tolerance or math.inf))
        for result in filter(bounds.apply_to, self.off):
            found.append(result.excess / bounds.slack if result.is_tolerable else result.excess)
        return max(found)

    def meets(self, bounds: Bounds) -> bool:
        return self.excess(bounds) <= 1


class Alternative(NamedTuple):
    """What was tried with no site in float32. `change` is "bfloat16", or an argument of `capture`."""

    change: str
    ok: bool
    rel_error: float
    grad_error: float | None


@dataclass(slots=True, frozen=True)
class Patch:
    """Pasted code wraps one function: `method` of the submodule `path` of `variable`, or the variable itself.

    `calls` maps a torch function's name to which of its calls run in float32, counted from 1 in
    each run of the wrapped function; None is all of them. Without `calls`, the whole function does.
    `kind` is the name of the variable's class if it is a module, and else its own.
    """

    variable: str
    kind: str
    path: str = ""
    method: str = ""
    calls: tuple[tuple[str, tuple[int, ...] | None], ...] = ()
    sites: tuple[CallSite, ...] = ()
    is_static: bool = False

    @property
    def in_module(self) -> bool:
        return bool(self.method) and not self.is_static


class Spelling(NamedTuple):
    """How the user writes a variable of the pasted code. `definition`: the lines that make it, if it is new."""

    name: str
    definition: str = ""


@dataclass(slots=True)
class Result:
    """A search and its outcome. It ends in "float32 is bad" only if that run has the same fault as the mixed one.

    - `before`, `after`: with no site in float32, and with `sites`. `best`: the nearest that a failed search came.
    - `minimal`: each of `sites` was left out in turn, and was needed.
    - `presumed`: how many were not left out, since they overflow on the same line as one that was needed.
    - `followers`: how many of them are there only since they would raise on the results of the others.
    - `code_errors`: of a run with the pasted code, unless the runs were used up.
    - `uncounted`: the functions of which that code takes all calls, since a loop decides their count.
    - `diff`: an edit of the user's source that met the bounds. `folder`: where to apply it, if not in the working one.
    - `fault`: what is wrong with the float32 run. `leak`: an operator that stayed in half precision there.
    - `left_narrow`: the kernels and modules that refuse float32, and ran there as captured.
    - `used_host`: the device was short of room. `shortage`: why some trial did not fit even so.
    - `has_only_noise`: on some batch its gradients are zero but for rounding, so no error is taken from them.
    """

    ending: Ending
    bounds: Bounds
    before: Errors
    after: Errors
    best: Errors | None = None
    sites: list[CallSite] = field(default_factory=list)
    minimal: bool = True
    presumed: int = 0
    followers: int = 0
    batches: int = 1
    margin: float = 1.0
    runs: int = 0
    patches: list[Patch] = field(default_factory=list)
    code: str = ""
    code_errors: Errors | None = None
    diff: str | None = None
    folder: str | None = None
    alternatives: list[Alternative] = field(default_factory=list)
    fault: str | None = None
    leak: str | None = None
    left_narrow: list[str] = field(default_factory=list)
    used_host: bool = False
    shortage: str | None = None
    compared_nothing: bool = False
    has_only_noise: bool = False
    uncounted: list[str] = field(default_factory=list)


@dataclass(slots=True)
class SavedRepair:
    """What a capture keeps of its latest repair. The fields that `Repair` has too mean the same.

    - `pieces`: the code to paste, cut at each place where it names `variable`, the captured model or function.
    - `own_code`: that code under the names of the notebook that made the capture, if those are known and differ.
    """

    ok: bool
    notes: list[str]
    rel_error: float
    grad_error: float | None = None
    sites: list[CallSite] = field(default_factory=list)
    minimal: bool = False
    runs: int = 0
    alternatives: list[Alternative] = field(default_factory=list)
    pieces: tuple[str, ...] = ()
    variable: str = "model"
    own_code: str = ""
    patch: str | None = None

    @property
    def code(self) -> str:
        return self.variable.join(self.pieces)

    @property
    def shown_code(self) -> str:
        """What the explorer and a report offer to paste."""
        return self.own_code or self.code

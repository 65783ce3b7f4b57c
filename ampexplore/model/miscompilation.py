"""Where the user's compiler backend takes the results away from eager's."""

from __future__ import annotations

from dataclasses import dataclass, field

from .accuracy import CallSite
from .graph import Phase


@dataclass(slots=True)
class Miscompilation:
    """The first call of dynamo's graphs that, once the backend has it too, takes the results away from eager's.

    - `gap`: of all the compiled code from eager, in `result`. `explained`: the most that rounding gives.
    - `steps`: for each trial in graph order, the last call that was compiled and the gap.
    - `suspects`: how many calls up to `site` may be the first, where the backend refused some parts of the graph.
    - `without_autocast`: it was found with autocast off, since half precision hides it.
    - `random`: the results agree once the compiler draws eager's random numbers.
    - `skips_casts`: they agree once inductor rounds wherever eager does.
    """

    site: CallSite | None
    phase: Phase
    result: str
    gap: float
    explained: float
    steps: list[tuple[CallSite, float]] = field(default_factory=list)
    compilations: int = 0
    suspects: int = 1
    without_autocast: bool = False
    random: bool = False
    skips_casts: bool = False

"""How the values of two runs differ, and why."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from .accuracy import CallSite
from .graph import Phase, Site
from .recording import Source

Verdict = Literal["identical", "rounding", "differs"]
Cause = Literal["inputs", "weights", "random", "logic", "precision", "compiler", "unknown"]
Letter = Literal["a", "b"]


class Place(NamedTuple):
    """A call on one `side`. In the backward `phase`, its derivative is meant."""

    module: str
    call: str
    file: str | None
    line: int | None
    phase: Phase
    side: Letter

    @property
    def site(self) -> Site | None:
        return None if self.file is None or self.line is None else Site(self.file, self.line)


class Blame(NamedTuple):
    """The first of the calls that put a result off.

    `left` is the part of the error that remains with them in float32. Where that is unknown, they have this `share`.
    """

    site: CallSite
    phase: Phase
    share: float | None
    left: float | None


@dataclass(slots=True)
class ValuePair:
    """A value and its counterpart. The gaps are relative L2 distances, None where a run lacks the value.

    - `name`: of an output, input or weight.
    - `gap`: as the code ran. `explained`: the most that ordinary rounding gives here.
    - `float32_gap`: with both sides in float32 or wider.
    - `parts`: the runs first part here. `is_result`: it is an output, the gradient of a weight or an input, or
      the change of a stored tensor, and then it `is_change`.
    """

    a: Place
    b: Place
    name: str
    dtypes: tuple[str, str]
    gap: float | None
    explained: float
    float32_gap: float | None
    parts: bool = False
    is_result: bool = False
    is_change: bool = False


@dataclass(slots=True)
class Compared:
    """What `ax.compare` found. `notes` begin with the verdict, and `sources` are those of a and of b."""

    titles: tuple[str, str]
    labels: tuple[str, str]
    sources: tuple[dict[str, Source], dict[str, Source]]
    verdict: Verdict = "differs"
    cause: Cause | None = None
    places: list[Place] = field(default_factory=list)
    rel_error: float | None = None
    grad_error: float | None = None
    closer: Letter | None = None
    pairs: list[ValuePair] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    reference: str = "float32"  # The format in which both sides ran as well.
    reference_explains: float | None = None  # If the sides differ in that format too, the gap that counts as none.
    # What the calls at `places` were given differently: by name, its `repr` in a and in b, or None if it was left out.
    arguments: dict[str, tuple[str | None, str | None]] = field(default_factory=dict)

    def source(self, place: Place) -> Source | None:
        return self.sources[place.side == "b"].get(place.file or "")

    def where(self, place: Place) -> str:
        """As "model.py:15"."""
        source = self.source(place)
        return f"{source.label if source else place.file}:{place.line}" if place.site else ""

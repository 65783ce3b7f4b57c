"""The values of a run, each reduced to a few numbers from which distances can be estimated."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from .accuracy import CallSite
from .graph import Failure
from .sequences import twins_by_count

LEAF_ROLES = ("input", "parameter", "buffer", "constant")
GRAD = ".grad"  # After a weight's name, it names what the step leaves there.


@dataclass(slots=True, eq=False)
class Sketch:
    """One tensor that a call gave, that came from outside, that the code returned, or by which it changed its state.

    Each stored tensor has a sketch of the role "change", which is zero if the run left it alone. Its site is the last
    call that wrote it. If the code calls backward itself, so has the `.grad` of each weight, as a change from zeros.

    - `site`: the call that gave it, or for a tensor from outside the first that read it.
    - `operands`: the positions of the values that it was made from.
    - `axis`: the one that was projected; each of the other positions is a row.
    - `moves`: its call is a view or a cast. `random`: its call drew numbers.
    - `backward`: for the result of a custom Function, the Function's own backward.
    - `norm`: of a tensor from outside. `trains`: such a tensor needs a gradient, or a change follows from one.
    - `digest`: of an output's bytes, or of the gradient of a tensor from outside.
    - `pattern`: a digest of where an output has masks, inf and NaN, all of which count as zero in its `rows`.
    - `arguments`: the numbers, flags and words that its call was given, by name or position.
    - `has_line`: False if its call came from torch's modules alone, so that its site's line is that of the capture.
    - `rows`, `gradient`: NumPy arrays with a few random projections of each row, which are inf for a row that has
      NaN or has overflowed. A file has one row for the whole tensor, as `packed` and `packed_gradient`.
    - `masks`, `minus_infs`: how many elements count as zero in `rows`, and how many of those are -inf.
    - `whole`: the tensor itself if it is kept; for one from outside, its gradient.
    """

    site: CallSite
    dtype: str
    shape: tuple[int, ...]
    operands: tuple[int, ...] = ()
    role: Literal["", "input", "parameter", "buffer", "constant", "output", "change"] = ""
    name: str = ""
    axis: int = -1
    moves: bool = False
    random: bool = False
    backward: CallSite | None = None
    norm: float | None = None
    trains: bool = False
    digest: str = ""
    packed: str = ""
    packed_gradient: str = ""
    arguments: dict[str, str] = field(default_factory=dict)
    has_line: bool = True
    pattern: str = ""
    rows: Any = field(init=False, default=None)
    gradient: Any = field(init=False, default=None)
    masks: int = field(init=False, default=0)
    minus_infs: int = field(init=False, default=0)
    whole: Any = field(init=False, default=None)

    @property
    def is_leaf(self) -> bool:
        return self.role in LEAF_ROLES


@dataclass(slots=True, eq=False)
class SketchedRun:
    """The values of one run in the order of their making.

    - `leak`: the first operator that computed in half precision.
    - `redrawn`: a call that backward ran again, and that drew other random numbers than in forward.
    - `clears_gradients`: the code called backward itself, and no weight has a `.grad` at the end.
    - `earlier_gradients`: the norm of all that `.grad` held when the code first called backward.
    - `left_out`: the returned objects whose tensors are not among the outputs.
    """

    values: list[Sketch] = field(default_factory=list)
    failure: Failure | None = None
    leak: str | None = None
    redrawn: CallSite | None = None
    clears_gradients: bool = False
    earlier_gradients: float = 0.0
    left_out: list[str] = field(default_factory=list)

    def counterparts(self, other: SketchedRun) -> list[Sketch | None]:
        """For each value, the same in another run of the program."""
        return twins_by_count(self.values, other.values, key=lambda value: (value.role, value.name or value.site))


@dataclass(slots=True, eq=False)
class Sketches:
    """The runs of one capture. `compiled` has only the results, with the user's own backend."""

    given: SketchedRun
    float32: SketchedRun
    float64: SketchedRun | None = None
    compiled: SketchedRun | None = None

"""What the checks need to know of a run, beyond its ops."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from .graph import Site

Special = Literal["nan", "+inf", "-inf"]
EventKind = Literal["backward", "scale", "unscale_", "step", "update", "optimizer"]


@dataclass(slots=True, frozen=True)
class Decorator:
    """A `custom_fwd` or `custom_bwd`. `deprecated`: it was spelled `torch.cuda.amp.custom_...`."""

    name: str
    device: str
    site: Site
    cast_inputs: str | None = None
    deprecated: bool = False


@dataclass(slots=True, frozen=True)
class Method:
    """The forward or backward of a custom Function: its `def` line, and the line that it ends on."""

    site: Site
    last_line: int
    decorator: Decorator | None = None

    def around(self, site: Site | None) -> Site:
        """A line of this method: what happens in the code that it calls is the method's."""
        is_inside = site and site.file == self.site.file and self.site.line <= site.line <= self.last_line
        return site if site and is_inside else self.site


@dataclass(slots=True, frozen=True)
class FunctionCall:
    """One `apply` of a custom Function, from the eager node at position `first_node` on.

    `autocast` and `dtypes` are what it was called with. `has_ctx`: forward is not split from `setup_context`.
    """

    name: str
    forward: Method
    backward: Method | None
    has_ctx: bool
    first_node: int
    autocast: str | None
    dtypes: tuple[str, ...]
    site: Site | None = None


@dataclass(slots=True)
class Region:
    """An autocast region that the code opened, around the eager nodes from `first_node` up to `end_node`."""

    device: str
    enabled: bool
    site: Site | None
    first_node: int
    end_node: int | None = None


@dataclass(slots=True, frozen=True)
class Event:
    """A call of backward, of a GradScaler's method or of an optimizer's step, before the node at `position`."""

    kind: EventKind
    position: int
    site: Site | None


@dataclass(slots=True, frozen=True)
class StaleCast:
    """A node that read a cached cast which was `distance` (relative L2) away from its weight."""

    node_id: str
    cast_id: str
    write_id: str | None
    distance: float


@dataclass(slots=True, frozen=True)
class Output:
    """A tensor that the code returned, and the node that made it."""

    name: str
    node_id: str
    numel: int
    nonfinite: int


@dataclass(slots=True, frozen=True)
class LostUpdate:
    """A write that changed its operand number `index` by less than half as much as it would have in float32.

    Of a sample of the elements, `unmoved` is the share that kept their values. `step` and `size` are the medians of
    the change that was asked for, and of the elements.
    """

    node_id: str
    index: int
    unmoved: float
    step: float
    size: float


@dataclass(slots=True, frozen=True)
class Ties:
    """In `tied` of some `rows`, a choice found equal scores at its cut.

    `spacing` is that of the dtype's numbers there, and `spread` about the standard deviation of a row's scores.
    """

    tied: int
    rows: int
    spacing: float
    spread: float


@dataclass(slots=True, frozen=True)
class Rounding:
    """A stored tensor whose values, or those that it was computed from, a `call` rounded to `dtype` before the step.

    `error` is its relative distance from what the same calls give in float32, where that was measured.
    """

    name: str
    call: str
    dtype: str
    site: Site | None
    error: float | None = None


@dataclass(eq=False)
class Evidence:
    """Gathered while the eager stage runs. The dicts are by node id.

    - `scalars`: the Python numbers among an op's arguments, by name.
    - `specials`: the worst that a result holds, where it is not all finite.
    - `peaks`: where a float16 op went non-finite and would not have in float32, its greatest magnitude there.
      Only a second run can tell that, so `diagnose` fills it in.
    - `zero_divisors`: for a float16 division with a non-finite result, how many zeros its divisor holds.
    - `whole`: for a cast to half precision that moved whole numbers, by how much at most.
    - `float8_losses`: for a cast to float8, the share of its operand's norm that it cut off or flushed.
    - `lost_updates`: None if the writes were not measured.
    - `roundings`: known only under `ampexplore run`, which is there when the model is built.
    - `device_lost`: the accelerator stopped answering, as it does for good after a device-side assert.
    """

    scalars: dict[str, dict[str, float]] = field(default_factory=dict)
    specials: dict[str, Special] = field(default_factory=dict)
    peaks: dict[str, float] = field(default_factory=dict)
    zero_divisors: dict[str, int] = field(default_factory=dict)
    whole: dict[str, float] = field(default_factory=dict)
    outputs: list[Output] = field(default_factory=list)
    functions: list[FunctionCall] = field(default_factory=list)
    regions: list[Region] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    stale_casts: list[StaleCast] = field(default_factory=list)
    device_lost: bool = False
    lost_updates: list[LostUpdate] | None = None
    float8_losses: dict[str, float] = field(default_factory=dict)
    ties: dict[str, Ties] = field(default_factory=dict)
    roundings: list[Rounding] = field(default_factory=list)

"""Which layers run in which format of 8 or 4 bits, and what that costs in accuracy."""

from __future__ import annotations

from dataclasses import dataclass, field

# The bits of an element. Scales add a little.
SCALED_FORMATS = {"fp8": 8, "fp8-rowwise": 8, "mxfp8": 8, "mxfp4": 4, "nvfp4": 4}


def parse_format(name: object) -> str:
    spelled = name.strip().lower().replace("_", "-") if isinstance(name, str) else None
    if spelled is None or spelled not in SCALED_FORMATS:
        raise ValueError(f"{name!r} is not a known format. Choose among {', '.join(map(repr, SCALED_FORMATS))}.")
    return spelled


@dataclass(slots=True)
class Layer:
    """The matrix products of one module. If it is not eligible, `reason` says why.

    - `flops`: of forward. `shape`: that of its weight, outputs first. `is_linear`: it is a plain `nn.Linear`,
      with no forward, hook or state of its own. `lends_weight`: other code reads the weight from it.
    - `is_in_encoder`: it is a part of torch's `TransformerEncoderLayer`, whose fused kernel would pass it by.
    - `sensitivity`: by format, an estimate of the outputs' error if this layer alone has it.
    - `saturated`, `flushed`: by format, the shares of its operands' elements that are cut off, and that become zero.
    """

    module: str
    flops: float = 0.0
    shape: tuple[int, ...] = ()
    is_linear: bool = False
    reason: str = ""
    sensitivity: dict[str, float] = field(default_factory=dict)
    saturated: dict[str, float] = field(default_factory=dict)
    flushed: dict[str, float] = field(default_factory=dict)
    lends_weight: bool = False
    is_in_encoder: bool = False


@dataclass(slots=True)
class SavedPlan:
    """`formats` is by module. `trials` has, for each plan that was run, its share of cheap FLOPs and its error.

    `offered` are the formats that could be chosen. A plan from `what_if` has no `tolerance`.
    `grad_trials` has the error of the gradients for each of the `trials`, if they have one.
    `worst_output` has the `rel_error`, if there are several. `unreached` are the planned layers that no run rounded.
    """

    offered: list[str]
    layers: list[Layer]
    formats: dict[str, str] = field(default_factory=dict)
    ok: bool = False
    rel_error: float = 0.0
    grad_error: float | None = None
    tolerance: float | None = None
    metric: str = "relative L2 error"
    runs: int = 0
    trials: list[tuple[float, float]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    grad_tolerance: float | None = None
    grad_trials: list[float | None] = field(default_factory=list)
    worst_output: str = ""
    unreached: list[str] = field(default_factory=list)

    @property
    def complete(self) -> bool:
        return not self.unreached


def flop_shares(layers: list[Layer], formats: dict[str, str]) -> dict[str, float]:
    """By format, of the eligible layers' FLOPs."""
    total, shares = sum(layer.flops for layer in layers if not layer.reason) or 1.0, dict[str, float]()
    for layer in layers:
        if name := formats.get(layer.module):
            shares[name] = shares.get(name, 0.0) + layer.flops / total
    return shares

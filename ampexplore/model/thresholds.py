"""How far from float32 a run may be, as a relative L2 distance, by the dtype that it ran in."""

from typing import NamedTuple


class Thresholds(NamedTuple):
    """Outputs are healthy below `harmless` and are reported above `ruinous`. The tolerances are those of `repair`."""

    harmless: float
    ruinous: float
    tolerance: float
    grad_tolerance: float


# The tolerances are several times what healthy transformers have; docs/accuracy.md lists theirs.
THRESHOLDS = {
    "float16": Thresholds(0.004, 0.02, 0.01, 0.1),
    "bfloat16": Thresholds(0.02, 0.05, 0.05, 0.3),
    "float8": Thresholds(0.12, 0.25, 0.25, 0.6),
    "float4": Thresholds(0.4, 0.8, 0.8, 1.5),
}

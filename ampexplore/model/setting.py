"""A cure that is no line of code."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

SettingKind = Literal[
    "bfloat16",
    "updated in float32",
    "weights in float32",
    "weights in float32 under autocast",
    "inputs as the weights",
    "no anomaly detection",
]


@dataclass(slots=True)
class Setting:
    """A change to how the model is loaded or run.

    - `dtype`: the half-precision dtype that it is about. `tensors`: the names of what is updated, or of
      the inputs that become float32 with the weights.
    - `loaders`: for each model that has a `from_pretrained`, its class's name and the keyword for a dtype there.
    """

    kind: SettingKind
    dtype: str = ""
    tensors: list[str] = field(default_factory=list)
    loaders: dict[str, str] = field(default_factory=dict)

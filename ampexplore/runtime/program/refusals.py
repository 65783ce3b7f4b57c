"""What in a program has been found to refuse float32."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ...model.graph import Site


class Part(NamedTuple):
    """A part of the code that may refuse float32.

    It is a torch function on one line, a class of Function or of module, or a line that asks for a tensor's dtype.
    """

    kind: Literal["call", "function", "module", "question"]
    name: str
    site: Site | None = None


@dataclass(slots=True)
class Refusals:
    """Shared by all variants of a program.

    - `conceded`: the parts that a float32 run leaves as they were captured.
    - `as_captured`: for each time that a part ran in mixed precision, its operands' dtypes and devices, or the answer
      to its question. None until a float32 run has raised.
    - `are_known`: a float32 run has passed, or the search for them has ended.
    """

    conceded: set[Part] = field(default_factory=set)
    as_captured: dict[Part, list[Any]] | None = None
    are_known: bool = False

"""How the compiled stages of a capture are traced."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .. import overrides
from ..internals.decompositions import Table, core_table
from ..internals.ops import OperatorBase, OpOverloadPacket


@dataclass(slots=True, frozen=True)
class CompileOptions:
    """`rules` are the `preserve` and `override` blocks that were open around `capture`.

    `users` is the result of `torch.compile` that was captured, which has the user's backend and options.
    """

    decompositions: Table | str | None = None
    dynamic: bool = False
    rules: tuple[overrides.Rule, ...] = ()
    users: Callable[..., Any] | None = None

    def table(self) -> Table | None:
        if isinstance(self.decompositions, str):
            return core_table()
        return self.decompositions

    def rules_to_apply(self) -> list[overrides.Rule]:
        """Those whose blocks have ended since."""
        return [rule for rule in self.rules if rule not in overrides.in_force()]

    def notes(self, uses_table: bool) -> list[str]:
        """What makes the graphs differ from those of a plain `torch.compile`."""
        parts = [str(rule) for rule in (*overrides.in_force(), *self.rules_to_apply())]
        if uses_table and self.decompositions:
            is_core = isinstance(self.decompositions, str)
            parts.append("core ATen's decompositions" if is_core else "the given decompositions")
        return [f"Traced with {' and '.join(parts)}."] if parts else []


def from_request(decompositions: Any, dynamic: Any, users: Callable[..., Any] | None) -> CompileOptions:
    """Called while `capture` runs."""
    if not isinstance(dynamic, bool):
        raise TypeError(f"dynamic must be True or False, not {dynamic!r}.")
    return CompileOptions(_checked_table(decompositions), dynamic, overrides.in_force(), users)


def _checked_table(given: Any) -> Table | str | None:
    if given is None or (isinstance(given, str) and given == "core"):
        return given
    if not isinstance(given, Mapping):
        kind, shown = (ValueError, repr(given)) if isinstance(given, str) else (TypeError, type(given).__name__)
        raise kind(
            f"decompositions must be 'core' or a mapping from operators to functions, not {shown}. "
            "torch._decomp.get_decompositions(ops) makes one."
        )
    table = dict(given.items())
    for op, rule in table.items():
        if isinstance(op, OpOverloadPacket):
            raise TypeError(f"decompositions has the key {op}, which torch would ignore. Name an overload of it.")
        if not isinstance(op, OperatorBase):
            raise TypeError(f"decompositions has the key {op!r}, which is not an operator such as aten.gelu.default.")
        if not callable(rule):
            raise TypeError(f"decompositions[{op}] must be callable, not {type(rule).__name__}.")
    return table

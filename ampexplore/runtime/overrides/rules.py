"""What one `preserve` or `override` asks for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..internals.ops import Args, Kwargs, schema_of, tensors_among


@dataclass(slots=True, frozen=True, eq=False)
class Rule:
    """Without an `impl`, the ops are kept whole."""

    ops: tuple[Any, ...]
    impl: Callable[..., Any] | None = None
    device: str | None = None

    def covers(self, op: Any, args: Args, kwargs: Kwargs) -> bool:
        return op in self.ops and self.device in (None, device_of(args, kwargs))

    def __str__(self) -> str:
        names = ", ".join(dict.fromkeys(str(op.overloadpacket) for op in self.ops))
        return (
            f"override({names}{f', device={self.device!r}' * bool(self.device)})" if self.impl else f"preserve({names})"
        )


def device_of(args: Args, kwargs: Kwargs) -> str:
    """As in the dispatcher, a CPU scalar beside another device's tensors does not count."""
    types = [tensor.device.type for tensor in tensors_among(args, kwargs.values())]
    types += [kwargs["device"].type] if kwargs.get("device") else []
    return next((name for name in types if name != "cpu"), "cpu")


def by_name(op: Any, args: Args, kwargs: Kwargs) -> Kwargs:
    """Every argument of the schema: the dispatcher leaves out those that have their default."""
    slots = schema_of(op).arguments
    given = {slot.name: value for slot, value in zip(slots, args, strict=False)} | kwargs
    return {slot.name: given.get(slot.name, slot.default_value) for slot in slots}

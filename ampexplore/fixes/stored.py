"""A run in which what the code keeps between steps is float32, while its casts and regions stay as they are."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..rerun.sites import in_backward
from ..rerun.upcast import reads_bits
from ..rerun.widening import AllInFloat32
from ..runtime.internals.ops import Args, Kwargs, tensors_among
from ..runtime.program.names import Names


class StoredInFloat32(AllInFloat32):
    """Each half-precision tensor from before the step has a stand-in, but for those whose names are `kept`.

    Converting the user's own tensors would not do: a change of dtype drops the hooks that DDP has put on them.
    """

    region, is_reference = nullcontext, False

    def __init__(self, names: Names, kept: Collection[str]) -> None:
        super().__init__()
        self._names, self._kept = names, kept
        self._made = WeakIdKeyDictionary()

    def __call__(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        result = super().__call__(func, args, kwargs)
        for tensor in tensors_among([result]):
            self._made[tensor] = True
        return result

    def converted(self, func: Any, args: Args, kwargs: Kwargs, is_function: bool = False) -> tuple[Any, Args, Kwargs]:
        if reads_bits(func, args, kwargs):
            return func, args, kwargs
        return func, *self._with_stand_ins(func, args, kwargs, is_function)

    def undo_float8(self) -> None:
        """Casts stay."""

    def replaces(self, tensor: torch.Tensor) -> bool:
        if not super().replaces(tensor):
            return False
        if name := self._names.of(tensor)[0]:
            return name not in self._kept
        # Such as an optimizer's state. What the engine hands to a hook was made in this run, out of our sight.
        return tensor not in self._made and tensor.grad_fn is None and not in_backward()

"""The tail of a step, where a loop may update an average of its weights. It also logs and loads the next batch."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..recorder.eager.recorder import Recorder
from ..runtime.internals import function_mode
from ..runtime.internals.modes import top_dispatch_mode, top_dispatch_mode_off, torch_function_off
from ..runtime.internals.ops import Args, Kwargs, tensors_among
from .stored import StoredChecks
from .taper import Taper, written_by


class Tail(TorchFunctionMode):
    """Lets the recorder, and any `taper`, see only the calls that concern the weights, until it is closed.

    Those read a weight, what such a call has given, or a stored tensor of a weight's shape. `stored` is told of
    the tensors from before the tail that they write.
    """

    def __init__(
        self, weights: Iterable[torch.Tensor], taper: Taper | None, stored: StoredChecks | None = None
    ) -> None:
        super().__init__()
        with torch_function_off():
            self._shapes = {weight.shape for weight in weights if weight.numel() > 1}
        self._taper, self._stored = taper, stored
        self._made = WeakIdKeyDictionary()  # Whether each tensor of the tail concerns the weights.
        if taper:
            taper.leave_functions()
        self.__enter__()

    def close(self) -> None:
        function_mode.remove(self)

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        with torch_function_off():
            matters = any(map(self._concerns_weights, tensors_among(args, kwargs.values())))
        if matters and self._stored:
            self._stored.before_write(tensor for tensor in written_by(func, args, kwargs) if tensor not in self._made)
        with ExitStack() as stack:
            if not matters and isinstance(top_dispatch_mode(), Recorder):
                stack.enter_context(top_dispatch_mode_off())
            result = self._taper.function(func, args, kwargs) if matters and self._taper else func(*args, **kwargs)
        for tensor in tensors_among([result]):
            self._made[tensor] = matters
        return result

    def _concerns_weights(self, tensor: torch.Tensor) -> bool:
        if isinstance(tensor, torch.nn.Parameter):
            return True
        if tensor in self._made:
            return bool(self._made[tensor])
        is_stored = tensor.is_floating_point() and tensor.grad_fn is None and not tensor.is_nested
        return is_stored and tensor.shape in self._shapes

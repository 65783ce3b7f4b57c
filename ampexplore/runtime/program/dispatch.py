"""A dispatch mode under which ops behave as they do without one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ...model.recording import Settings
from ..autocast.kernels import AutocastKernels
from ..emulation.tensor_cores import run_like_tensor_cores
from ..internals import ranks
from ..internals.compat import never_compile
from ..internals.compiler import uncompiled
from ..internals.dispatcher import (
    AUTOCAST_KEYS,
    AUTOGRAD_KEYS,
    DispatchKey,
    autocast_key,
    backend_key,
    has_kernel,
    has_python_kernel,
    kernel_at,
    key_set,
    keys_as_called,
)
from ..internals.fakes import FakeTensor
from ..internals.keys import Caller, Callers
from ..internals.modes import TorchDispatchMode, count_dispatch_modes, dispatch_modes, torch_function_off
from ..internals.ops import Args, Kwargs, Op, OpOverload, describe, tensors_among
from ..internals.storage import is_dense
from .undo import Undo

# Torch turns off every dispatch key above Python inside a mode. Kernels rely on these.
_LAZY_VIEW_KEYS = key_set("Conjugate", "Negative", "ZeroTensor")
_WITH_AUTOCAST = _LAZY_VIEW_KEYS | AUTOCAST_KEYS
_SNAPSHOT_KEY = key_set("PythonTLSSnapshot")
_VIEW_TRACKING_KEY = key_set("ADInplaceOrView")
_PLAIN_TYPE = (torch.Tensor,)


class TransparentDispatchMode(TorchDispatchMode):
    """Runs each op with the dispatch keys that it would have had, and tells `undo` what it writes.

    Subclasses record in `observe`.
    """

    supports_higher_order_operators = True

    def __init__(self, settings: Settings, kernels: AutocastKernels, undo: Undo) -> None:
        super().__init__()
        self.kernels, self.undo = kernels, undo
        self._ops: dict[int, Op] = {}
        self.callers = Callers(settings.device)
        self.imitates_kernels = settings.imitated
        self._in_job = ranks.in_job()
        self._autocast_key = autocast_key(settings.device)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def is_active_here(self) -> bool:
        """Patches are process-wide, but modes belong to a thread and to its backward passes."""
        return self in dispatch_modes()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Torch's wrapper would cost each op as much as its range does; see `never_compile` below."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch_function_off():
            if (op := self._ops.get(id(func))) is None:
                if not isinstance(func, OpOverload):
                    return self.higher_order(func, args, kwargs)
                op = self._ops[id(func)] = describe(func)
            if self._in_job and ranks.unwraps_itself(types):
                return NotImplemented  # Its local ops and collectives come through here next.
            if types and _are_quantised(types):
                return NotImplemented  # Its ops on the narrow data come through here next.
            if op.bookkeeping or (self._in_job and ranks.is_planning(types)):
                return func(*args, **kwargs)
            # Autograd detaches what it saves without the dispatcher, which names the plain type.
            if (types and types != _PLAIN_TYPE) or count_dispatch_modes():
                return self.route(op, args, kwargs, self.callers.unusual())
            if op.rearranges:
                return self.rearrange(op, args)
            return self.route(op, args, kwargs, self.callers.unusual() if types else self.callers.plain())

    def route(self, op: Op, args: Args, kwargs: Kwargs, caller: Caller) -> Any:
        is_one = op.is_unary and isinstance(args[0], torch.Tensor)
        tensors = [args[0]] if is_one else tensors_among(args, kwargs.values())
        if op.composite and _runs_composite_kernel(op, tensors):
            return self.open_composite(op, args, kwargs, caller)
        self.undo.before_op(op, args, kwargs)
        result = self.observe(op, args, kwargs, tensors, caller)
        if self.undo.follows_ops:
            self.undo.after_op(op, tensors, result)
        return result

    def rearrange(self, op: Op, args: Args) -> Any:
        """Run a view such as `t` for a plain caller. Nearly half of a model's ops are these, and they need little."""
        return op.run(*args)

    def observe(self, op: Op, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor], caller: Caller) -> Any:
        """Run one op."""
        if op.kind == "view":
            return op.run(*args, **kwargs)
        keys = self._kernel_keys(op)
        with caller.keys_back_on(keys) if op.foreign else caller.in_kernel(keys):
            if self.imitates_kernels:
                return run_like_tensor_cores(op, args, kwargs)
            return op.run(*args, **kwargs)

    def higher_order(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        """These are dispatched in Python, which turns no key off."""
        return func(*args, **kwargs)

    def open_composite(self, op: Op, args: Args, kwargs: Kwargs, caller: Caller) -> Any:
        """Where autograd is off, a composite op arrives whole. Go on to the ops that it is made of."""
        with self.looking_inside(op, caller):
            return kernel_at(op.overload, DispatchKey.CompositeImplicitAutograd)(*args, **kwargs)

    @contextmanager
    def looking_inside(self, op: Op, caller: Caller) -> Iterator[None]:
        """Have the ops that a kernel calls come through this mode too."""
        keys = self._kernel_keys(op) | _SNAPSHOT_KEY
        if not has_kernel(op.qualified, "ADInplaceOrView"):
            keys |= _VIEW_TRACKING_KEY
        if not op.composite and not any(has_kernel(op.qualified, k) for k in ("Autograd", "AutogradCPU")):
            keys |= AUTOGRAD_KEYS  # Autograd's fallback leaves itself on.
        guard = caller.keys_back_on(keys)
        # Restoring the snapshot also clears it, so each op inside takes a new one.
        with keys_as_called(), guard, self:
            yield

    def _kernel_keys(self, op: Op) -> Any:
        """Autocast is off within a listed op, and stays on within any other."""
        if self.kernels.running.listed or (op.foreign and has_kernel(op.qualified, self._autocast_key)):
            return _LAZY_VIEW_KEYS
        return _WITH_AUTOCAST


if not never_compile(TransparentDispatchMode.__torch_dispatch__):
    TransparentDispatchMode.__torch_dispatch__ = uncompiled(TransparentDispatchMode.__torch_dispatch__)  # type: ignore[method-assign]


def python_kernel_key(op: Op, tensors: list[torch.Tensor]) -> str | None:
    """The dispatch key of a custom op's kernel for these tensors, if that is written in Python."""
    if not all(is_dense(tensor) for tensor in tensors):
        return None
    backend = backend_key(next((t.device.type for t in tensors if not t.is_cpu), "cpu"))
    keys = (backend, "CompositeExplicitAutograd", "CompositeImplicitAutograd")
    return backend if any(has_python_kernel(op.qualified, key) for key in keys) else None


def call_kernel(op: Op, key: str, args: Args, kwargs: Kwargs) -> Any:
    """Call an op's kernel directly. Within `looking_inside`, the op itself would come through the mode again."""
    kernel: Any = torch.library.get_kernel(op.overload, key)
    return kernel.call_boxed(key_set(key), *args, **kwargs)


def _are_quantised(types: tuple[type, ...]) -> bool:
    """torchao's wrappers claim the dtype that they were made from, and hide the one that they compute in."""
    return any(kind.__module__.startswith("torchao.") for kind in types)


def _runs_composite_kernel(op: Op, tensors: list[torch.Tensor]) -> bool:
    if not all((is_dense(tensor) or isinstance(tensor, FakeTensor)) and not tensor.is_quantized for tensor in tensors):
        return False
    backends = {backend_key(tensor.device.type) for tensor in tensors}
    own_kernels = {"CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional", *backends}
    return not any(has_kernel(op.qualified, key) for key in own_kernels)

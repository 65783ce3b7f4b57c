"""A dispatch mode under which ops behave as they do without one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from ..model.recording import Settings
from . import ranks
from .autocast.kernels import AutocastKernels
from .autocast.tensor_cores import run_like_tensor_cores
from .compat import AUTOCAST_KEYS, AUTOGRAD_KEYS, C, autocast_key, has_kernel, is_dense, key_set, never_compile
from .ops import Args, Kwargs, Op, describe, tensors_among
from .undo import Undo

# Torch turns off every dispatch key above Python inside a mode. Kernels rely on these.
_LAZY_VIEW_KEYS = key_set("Conjugate", "Negative", "ZeroTensor")
_SNAPSHOT_KEY = key_set("PythonTLSSnapshot")
_VIEW_TRACKING_KEY = key_set("ADInplaceOrView")


class FaithfulMode(TorchDispatchMode):
    """Runs each op with the dispatch keys that it would have had, and tells `undo` what it writes.

    Subclasses record in `observe`.
    """

    supports_higher_order_operators = True

    def __init__(self, settings: Settings, kernels: AutocastKernels, undo: Undo) -> None:
        super().__init__()
        self.kernels, self.undo = kernels, undo
        self._ops: dict[int, Op] = {}
        self._still_off: dict[tuple[int, int, bool], Any] = {}
        self._imitated = settings.imitated
        self._in_job = ranks.in_job()
        self._autocast_key_name = autocast_key(settings.device)
        self._autocast_key = C._dispatch_key_parse(self._autocast_key_name)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def is_active_here(self) -> bool:
        """Patches are process-wide, but modes belong to a thread and to its backward passes."""
        return self in _get_current_dispatch_mode_stack()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Torch's wrapper would cost each op as much as its range does; see `never_compile` below."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with C.DisableTorchFunction():
            if (op := self._ops.get(id(func))) is None:
                if not isinstance(func, torch._ops.OpOverload):
                    return self.higher_order(func, args, kwargs)
                op = self._ops[id(func)] = describe(func)
            if self._in_job and ranks.unwraps_itself(types):
                return NotImplemented  # Its local ops and collectives come through here next.
            if op.bookkeeping or (self._in_job and ranks.is_planning(types)):
                return func(*args, **kwargs)
            with C._RestorePythonTLSSnapshot():
                off = C._dispatch_tls_local_exclude_set()
            tensors = tensors_among(args, kwargs.values()) if kwargs else tensors_among(args)
            if op.composite and _runs_composite_kernel(op, tensors):
                return self.open_composite(op, args, kwargs, off)
            if op.kind == "view":
                return self.observe(op, args, kwargs, tensors, off)
            self.undo.before_op(op, args, kwargs)
            result = self.observe(op, args, kwargs, tensors, off)
            self.undo.after_op(op, tensors, result)
            return result

    def observe(self, op: Op, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor], off: Any) -> Any:
        """Run one op. `off` are the dispatch keys that were off where the user's code called it."""
        if op.kind == "view":
            return op.run(*args, **kwargs)
        with self._kernel_keys_back_on(op, off):
            if self._imitated:
                return run_like_tensor_cores(op, args, kwargs)
            return op.run(*args, **kwargs)

    def higher_order(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        """These are dispatched in Python, which turns no key off."""
        return func(*args, **kwargs)

    def open_composite(self, op: Op, args: Args, kwargs: Kwargs, off: Any) -> Any:
        """Where autograd is off, a composite op arrives whole. Go on to the ops that it is made of."""
        with self.looking_inside(op, off):
            return op.overload._op_dk(C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)

    @contextmanager
    def looking_inside(self, op: Op, off: Any) -> Iterator[None]:
        """Have the ops that a kernel calls come through this mode too."""
        keys = _LAZY_VIEW_KEYS | _SNAPSHOT_KEY | self._autocast_keys_inside(op)
        if not has_kernel(op.qualified, "ADInplaceOrView"):
            keys |= _VIEW_TRACKING_KEY
        if not op.composite and not any(has_kernel(op.qualified, k) for k in ("Autograd", "AutogradCPU")):
            keys |= AUTOGRAD_KEYS  # Autograd's fallback leaves itself on.
        guard = self._keys_back_on(keys, off)
        # Restoring the snapshot also clears it, so each op inside takes a new one.
        with C._RestorePythonTLSSnapshot(), guard, self:
            yield

    def autocast_is_on(self, off: Any) -> bool:
        return not off.has(self._autocast_key)

    def _autocast_keys_inside(self, op: Op) -> Any:
        """Autocast is off within a listed op, and stays on within any other."""
        if self.kernels.current or (op.foreign and has_kernel(op.qualified, self._autocast_key_name)):
            return _LAZY_VIEW_KEYS
        return AUTOCAST_KEYS

    def _kernel_keys_back_on(self, op: Op, off: Any) -> Any:
        """`_keys_back_on` for a kernel, remembered: arithmetic on key sets is slow from Python."""
        inside, now = self._autocast_keys_inside(op), C._dispatch_tls_local_exclude_set()
        case = off.raw_repr(), now.raw_repr(), inside is AUTOCAST_KEYS
        if (still_off := self._still_off.get(case)) is None:
            still_off = self._still_off[case] = now - ((_LAZY_VIEW_KEYS | inside) - off)
        return C._ForceDispatchKeyGuard(C._dispatch_tls_local_include_set(), still_off)

    @staticmethod
    def _keys_back_on(keys: Any, off: Any) -> Any:
        still_off = C._dispatch_tls_local_exclude_set() - (keys - off)
        return C._ForceDispatchKeyGuard(C._dispatch_tls_local_include_set(), still_off)


if not never_compile(FaithfulMode.__torch_dispatch__):
    FaithfulMode.__torch_dispatch__ = torch._disable_dynamo(FaithfulMode.__torch_dispatch__)  # type: ignore[method-assign]


def _runs_composite_kernel(op: Op, tensors: list[torch.Tensor]) -> bool:
    if not all((is_dense(tensor) or isinstance(tensor, FakeTensor)) and not tensor.is_quantized for tensor in tensors):
        return False
    backends = {C._dispatch_key_for_device(tensor.device.type) for tensor in tensors}
    own_kernels = {"CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional", *backends}
    return not any(has_kernel(op.qualified, key) for key in own_kernels)

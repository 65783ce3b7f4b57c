"""The torch-function mode, which sees the user's call before autocast does."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...model.graph import Node
from ...runtime.autocast.cast_lists import OWN_RULE
from ...runtime.autocast.imitation import is_eligible
from ...runtime.autocast.kernels import AutocastOp
from ...runtime.internals import function_mode
from ...runtime.internals.compat import redispatch_function
from ...runtime.internals.dispatcher import autocast_key, has_kernel, unobserved
from ...runtime.internals.modes import absent
from ...runtime.internals.ops import Args, Kwargs, OpOverload, OpOverloadPacket, describe, tensors_among
from .calls import Pending, call_name
from .recorder import Recorder

_T: Any = torch.Tensor
# Its inner calls are what users look for. Redispatching every Python function would recurse.
_OPENED = torch.nn.functional.multi_head_attention_forward
_EXPOSERS = frozenset([_T.numpy, _T.__array__, _T.__dlpack__, _T.data_ptr])
_SETTERS = frozenset([_T.grad.__set__, _T.data.__set__, _T.requires_grad.__set__, _T.requires_grad_])
_OPERATORS = (OpOverload, OpOverloadPacket)
_UNINITIALISED: type = torch.nn.parameter.UninitializedTensorMixin  # type: ignore[attr-defined]


class CallMode(TorchFunctionMode):
    recorder: Recorder
    initialised_lazy_module = False

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        recorder = self.recorder
        if args and isinstance(args[0], _UNINITIALISED):
            self.initialised_lazy_module = True
            with unobserved():
                return func(*args, **kwargs)
        if func is _OPENED and redispatch_function:
            with self:
                return redispatch_function(func, types, args, kwargs)
        if func in _EXPOSERS:
            # A kernel that is given a trainable weight reads it; copying them all would be costly.
            recorder.expose(args[0], may_be_written=func is not _T.data_ptr or not args[0].requires_grad)
        elif func in _SETTERS:
            with unobserved():
                recorder.undo.keep(args[0])
            if func == _T.data.__set__:
                recorder.values.forget(args[0])
        thread = recorder.calls.thread
        pending = Pending(func, args, kwargs)
        before, thread.pending = thread.pending, pending
        try:
            if isinstance(func, _OPERATORS):
                with self._own_autocast_rule(func, args, kwargs):
                    return func(*args, **kwargs)
            return func(*args, **kwargs)
        except Exception as error:
            self._note_refusal(error, pending)
            raise
        finally:
            thread.pending = before
            if pending.last is not None:
                recorder.sequence.claim(pending.last)

    def has_other_overrides(self, operands: Any) -> bool:
        """`has_torch_function` as it would answer without us. Transformer layers ask before their fast path."""
        with absent(self):
            return function_mode.has_other_overrides(operands)

    def _own_autocast_rule(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        """A custom op's autocast kernel is not ours to replace, so its casts are recognised from here."""
        kernels = self.recorder.kernels
        overloads = [func] if isinstance(func, _OPERATORS[0]) else [getattr(func, n) for n in func.overloads()]
        key = autocast_key(kernels.device)
        op = next((op for op in map(describe, overloads) if op.foreign and has_kernel(op.qualified, key)), None)
        if op is None or not torch.is_autocast_enabled(kernels.device):
            return nullcontext()
        operands = [t for t in tensors_among(args, kwargs.values()) if is_eligible(t, kernels.device)]
        return kernels.inside(AutocastOp(op.name, OWN_RULE, None, operands))

    def _note_refusal(self, error: Exception, pending: Pending) -> None:
        """A call can fail its own checks before any op runs. If that ends the run, it gets a node."""
        recorder = self.recorder
        name = call_name(pending.func)
        if name in ("backward", "grad") or type(error).__name__ == "_StopRecomputationError":
            return
        with unobserved():
            operands = tensors_among(pending.args, pending.kwargs.values())
            inputs = [recorder.values.read(t) for t in operands if not torch.nn.parameter.is_lazy(t)]
        step = recorder.calls.step()
        node = Node(name, recorder.calls.current(name, step), inputs)
        node.autocast = recorder.autocast_dtype(recorder.caller())
        if step and step.forward:
            node.forward_id = step.forward.id
        recorder.note_refusal(error, node, pending.args, pending.kwargs)

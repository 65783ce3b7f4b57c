"""The dispatch mode under which the op and its reference run. It poisons new memory, and notes what kernels do."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from ..model.graph import Site
from ..model.recording import Settings
from ..recorder.compiled.fake_kernels import FakeMismatch, fake_mismatch, fake_results
from ..recorder.eager.specs import invocation
from ..runtime.autocast.kernels import AutocastKernels
from ..runtime.internals import frames
from ..runtime.internals.custom_ops import definition_of
from ..runtime.internals.dispatcher import unobserved
from ..runtime.internals.keys import Caller
from ..runtime.internals.ops import Args, Kwargs, Op, tensors_among, tensors_at
from ..runtime.internals.storage import address_of, is_dense
from ..runtime.internals.structures import map_tensors
from ..runtime.program.dispatch import TransparentDispatchMode, call_kernel, python_kernel_key
from ..runtime.program.undo import Undo
from .definitions import site_of
from .guards import Padded, poison_for, same_bits

# Kernels write their results into these, and into `empty`.
_FILLED = frozenset("zeros zeros_like new_zeros full full_like new_full clone".split())
_SOFTMAXES = frozenset("_softmax _safe_softmax _log_softmax logsumexp".split())
_INTERPRETER = os.path.join("triton", "runtime", "interpreter.py")


class Poison(NamedTuple):
    """Whether there is NaN, or else zeros: in memory that the op `allocates`, and `around` its operands.

    A poison that `is_finite` is a large number, for a maximum, which passes over NaN.
    """

    allocates: bool = True
    around: bool = True
    is_finite: bool = False


class Allocation(NamedTuple):
    memory: Padded
    is_blank: bool
    site: Site | None


class Inspector(TransparentDispatchMode):
    """For one call. `poison` is None for a reference, which is trusted to stay within its tensors.

    - `largest`: the most elements that any op returned. `dtypes`: all that they returned.
    - `largest_score`: the largest number that a softmax was given.
    - `announced`: the addresses of the tensors that a custom op's schema says that it writes.
    - `interpreted`: the dtypes that were handed to Triton's interpreter. `has_bare_kernel`: one ran in no custom op.
    - `custom_ops`: the `torch.library` ops that ran. `wrong_fakes`: where their fake kernels differ from them.
    - `undeclared`: those that wrote an argument which their schema does not list as written, with their lines.
    - `has_own_generator`: an op drew from another generator than the global one.
    - `torch_raised`: one of torch's own ops raised.
    """

    def __init__(
        self, settings: Settings, kernels: AutocastKernels, poison: Poison | None, fakes: dict[Any, Any]
    ) -> None:
        super().__init__(settings, kernels, Undo())
        self.allocations: list[Allocation] = []
        self.largest = 0
        self.largest_score = 0.0
        self.dtypes: set[torch.dtype] = set()
        self.announced: set[int] = set()
        self.interpreted: set[torch.dtype] = set()
        self.has_bare_kernel = False
        self.undeclared: list[tuple[str, Site | None]] = []
        self.has_own_generator = False
        self.torch_raised = False
        self.custom_ops: list[Op] = []
        self.wrong_fakes: list[FakeMismatch] = []
        self.has_tried_fakes = False
        self._poison = poison
        self._fakes = fakes  # What fake kernels have given in all calls so far.
        self._depth = 0  # Of custom ops.

    def route(self, op: Op, args: Args, kwargs: Kwargs, caller: Caller) -> Any:
        try:
            return super().route(op, args, kwargs, caller)
        except Exception:
            self.torch_raised |= not op.foreign
            raise

    def rearrange(self, op: Op, args: Args) -> Any:
        try:
            return super().rearrange(op, args)
        except Exception:
            self.torch_raised = True
            raise

    def observe(self, op: Op, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor], caller: Caller) -> Any:
        if op.asserts and not all(tensor.is_cpu for tensor in tensors):
            _rehearse_on_host(op, args, kwargs)
        if op.base in _SOFTMAXES and tensors[0].numel():
            with unobserved():
                self.largest_score = max(self.largest_score, float(tensors[0].detach().max()))
        self.has_own_generator |= op.random and kwargs.get("generator") is not None
        if op.foreign:
            result = self._custom_op(op, args, kwargs, tensors, caller)
        else:
            result = super().observe(op, args, kwargs, tensors, caller)
        if op.base == "set_":
            self._note_interpreter(tensors[0])
        else:
            for tensor in tensors_among([result]):  # A view too, since a copy of an expanded one takes all its size.
                self.dtypes.add(tensor.dtype)
                self.largest = max(self.largest, tensor.numel())
        if op.writes and not op.foreign and (op.allocates or "out" in kwargs):  # It may grow into its padding.
            resized = set(map(address_of, tensors_at(op.writes, args, kwargs)))
            self.allocations = [one for one in self.allocations if address_of(one.memory.own) not in resized]
        if self._poison and not op.writes and (op.allocates or op.base in _FILLED):
            self._pad(result, op.allocates, self._poison)
        return result

    def _custom_op(self, op: Op, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor], caller: Caller) -> Any:
        self.custom_ops.append(op)
        self.announced.update(map(address_of, tensors_at(op.writes, args, kwargs)))
        key = python_kernel_key(op, tensors)
        declared = set(map(address_of, tensors_at(op.writes, args, kwargs)))
        watched = [
            tensor for tensor in tensors if self._poison and is_dense(tensor) and address_of(tensor) not in declared
        ]
        with unobserved():
            copies = [tensor.clone() for tensor in watched]
        self._depth += 1
        try:
            if key is None:
                result = super().observe(op, args, kwargs, tensors, caller)
            else:
                with self.looking_inside(op, caller), self.kernels.inside(None):
                    result = call_kernel(op, key, args, kwargs)
        finally:
            self._depth -= 1
        with unobserved():
            if not all(map(same_bits, watched, copies)):
                self.undeclared.append((op.overload.name(), site_of(definition_of(op.overload.name()))))
        if self._poison and (call := invocation(op.overload, args, kwargs)):
            if call.key not in self._fakes:
                self._fakes[call.key] = fake_results(call)
            if (fakes := self._fakes[call.key]) is not None:
                self.has_tried_fakes = True
                self.wrong_fakes += filter(None, [fake_mismatch(call, fakes, tensors_among([result]))])
        return result

    def _note_interpreter(self, tensor: torch.Tensor) -> None:
        """The interpreter makes a new tensor on the memory of each that a kernel is given."""
        if any(frame.f_code.co_filename.endswith(_INTERPRETER) for frame in frames.outward(sys._getframe())):
            self.interpreted.add(tensor.dtype)
            self.has_bare_kernel |= not self._depth

    def _pad(self, tensor: torch.Tensor, is_blank: bool, poison: Poison) -> None:
        is_plain = type(tensor) is torch.Tensor and is_dense(tensor) and not (tensor.is_quantized or tensor.is_meta)
        if not (is_plain and tensor.numel()):
            return
        filling = poison_for(tensor.dtype, poison.is_finite) if poison.allocates else 0
        # Pinned memory cannot grow, and the narrowest dtypes cannot be filled.
        with unobserved(), suppress(RuntimeError):
            self.allocations.append(Allocation(Padded(tensor, filling, is_blank), is_blank, frames.caller_site()))


def _rehearse_on_host(op: Op, args: Args, kwargs: Kwargs) -> None:
    """An index that is out of range would end an accelerator's context. On the host it raises."""
    with unobserved(), suppress(NotImplementedError):
        args, kwargs = map_tensors(lambda tensor: tensor.cpu(), (args, kwargs))
        op.run(*args, **kwargs)

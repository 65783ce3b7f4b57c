"""Runs a program on tensors that have shapes and dtypes but no memory."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ..internals.dispatcher import unobserved
from ..internals.fakes import FakeTensor, FakeTensorMode, active_fake_mode, fake_mode_off
from ..internals.function_mode import TransparentFunctionMode
from ..internals.hook_points import hook
from ..internals.modules import RNN_WEIGHT_LISTS, own_buffers, own_parameters
from ..internals.ops import Args, Kwargs, tensors_among
from ..internals.storage import is_dense
from ..internals.structures import map_tensors
from ..internals.tensors import mark_as_parameter
from .names import Names
from .program import Isolation, Program

_ALSO_GROUPED = (torch.float32, torch.float16)
_NORMS = ("native_batch_norm.", "_native_batch_norm_legit", "native_layer_norm.", "native_group_norm.")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FakeProgram(Program):
    """The user's tensors, whether meta, fake or real, are never computed with: each has a fake twin."""

    _twins: _Twins
    _modules_met: weakref.WeakSet[nn.Module]

    @classmethod
    def of(cls, program: Program) -> FakeProgram:
        with fake_mode_off():
            twins = _Twins(program.settings.device)
            args, kwargs = map_tensors(twins.of, program.arguments())
            names = Names(program.fn, args, kwargs)
            names.reachable[:] = [(n, twins.of(x) if isinstance(x, torch.Tensor) else x) for n, x in names.reachable]
        plain = replace(program, args=args, kwargs=kwargs, names=names)
        return cls(**vars(plain), _twins=twins, _modules_met=weakref.WeakSet())

    @contextmanager
    def isolated(self) -> Iterator[Isolation]:
        with fake_mode_off(), ExitStack() as outer:
            lent: set[int] = set()

            def lend_twins(root: nn.Module) -> None:
                for module in root.modules():
                    if id(module) not in lent:
                        lent.add(id(module))
                        outer.enter_context(self._twins.in_place_of_tensors(module))

            for module in (*self.names.modules(), *self._modules_met):
                lend_twins(module)
            with super().isolated() as isolation, ExitStack() as stack:
                if self.fingerprint is None:
                    self._meet_modules(stack, lent, lend_twins)
                stack.enter_context(self._twins.installed())
                stack.enter_context(self._twins.fake_mode)
                yield isolation

    def _meet_modules(self, stack: ExitStack, lent: set[int], lend_twins: Callable[[nn.Module], None]) -> None:
        """The first run finds the modules that the code reaches in ways that cannot be seen beforehand."""
        home = threading.get_ident()

        @hook(stack, "torch.nn.Module.__call__")
        def call(call_module: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling() and id(module) not in lent and threading.get_ident() == home:
                self._modules_met.add(module)
                lend_twins(module)
            return call_module(module, *args, **kwargs)


class _FakeMode(FakeTensorMode):
    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Mends two of torch's fake kernels, whose dtypes are not those of the real ones."""
        if func is torch.ops.aten._grouped_mm.default and args[0].dtype is args[1].dtype in _ALSO_GROUPED:
            return self._grouped_product(types, args)
        result: Any = super().dispatch(func, types, args, kwargs or {})
        # A norm with float32 weights has float32 statistics, where the fake kernel gives them the input's dtype.
        if func.__name__.startswith(_NORMS) and any(t.dtype is torch.float32 for t in tensors_among(args[1:])):
            widen = torch.ops.aten._to_copy.default
            statistics = [self.dispatch(widen, types, (t,), {"dtype": torch.float32}) for t in result[1:3]]
            return (result[0], *statistics, *result[3:])
        return result

    def _grouped_product(self, types: Any, args: Any) -> Any:
        """The fake kernel takes only bfloat16, so it is given stand-ins whose rows are as many bytes apart."""
        aten, stand_ins = torch.ops.aten, []
        for operand in args[:2]:
            strides = [stride * operand.itemsize // 2 if stride > 1 else stride for stride in operand.stride()]
            options = {"dtype": torch.bfloat16, "device": operand.device}
            stand_ins.append(self.dispatch(aten.empty_strided.default, (), (operand.shape, strides), options))
        result = self.dispatch(aten._grouped_mm.default, types, (*stand_ins, *args[2:4]))
        return self.dispatch(aten._to_copy.default, types, (result,), {"dtype": args[0].dtype})


class _Twins(TransparentFunctionMode):
    """Modules are lent their twins. As a mode, it swaps what is held elsewhere, as by an optimizer."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self.fake_mode = _FakeMode(allow_non_fake_inputs=True)
        self._device = device
        self._made = WeakIdKeyDictionary()

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, FakeTensor) and tensor.fake_mode is self.fake_mode:
            return tensor
        with unobserved():
            if torch.func.debug_unwrap(tensor) is not tensor:
                return tensor  # A twin of what `vmap` or `grad` has wrapped would lose its batch and its history.
            if nn.parameter.is_lazy(tensor):
                raise ValueError("fake=True needs the shapes of a lazy module's weights. Run it once first.")
            if not (isinstance(tensor, FakeTensor) or is_dense(tensor)):
                return tensor  # Sparse, nested or a wrapper: the fake mode converts it at each op.
            form = (tensor.dtype, tensor.shape, tensor.requires_grad)
            if tensor not in self._made or self._made[tensor][0] != form:
                self._made[tensor] = form, self._new(tensor)
            return self._made[tensor][1]

    def _new(self, tensor: torch.Tensor) -> torch.Tensor:
        device = tensor.device if tensor.device.type == self._device else torch.device(self._device)
        with torch.inference_mode(False):
            meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
            # A lone number, such as an optimizer's step count, stays known.
            is_number = type(tensor) is torch.Tensor and tensor.is_cpu and not tensor.dim()
            constant = tensor.detach().clone() if is_number and not tensor.requires_grad else None
            twin: Any = FakeTensor(self.fake_mode, meta, device, constant=constant)
            if constant is not None:
                self.fake_mode.fake_tensor_converter.add_constant_storage_mapping(twin)
            twin.requires_grad = tensor.requires_grad  # Within `vmap`, the method is refused.
        if isinstance(tensor, nn.Parameter):
            mark_as_parameter(twin)
        if not isinstance(tensor, FakeTensor):
            vars(twin).update(vars(tensor))
        return twin

    @contextmanager
    def in_place_of_tensors(self, module: nn.Module) -> Iterator[None]:
        tables: list[Any] = [vars(module), own_parameters(module), own_buffers(module)]
        swaps = [
            (table, name, thing, self.of(thing))
            for table in tables
            for name, thing in table.items()
            if isinstance(thing, torch.Tensor)
        ]
        if isinstance(module, nn.RNNBase):  # It lists its weights a second time, and renews the list by itself.
            swaps += [(vars(module), n, vars(module)[n], vars(module)[n]) for n in RNN_WEIGHT_LISTS]
        try:
            for table, name, _, twin in swaps:
                table[name] = twin
            yield
        finally:
            for table, name, original, _ in swaps:
                table[name] = original

    def rewritten(self, func: Any, args: Args, kwargs: Kwargs) -> tuple[Any, Args, Kwargs]:
        if self.fake_mode.in_kernel_invocation or active_fake_mode() is None:
            return func, args, kwargs
        return func, self._swapped(args), {name: self._swapped(arg) for name, arg in kwargs.items()}

    def _swapped(self, thing: Any) -> Any:
        if type(thing) in (list, tuple):
            return type(thing)([self._swapped(item) for item in thing])
        return self.of(thing) if isinstance(thing, torch.Tensor) else thing

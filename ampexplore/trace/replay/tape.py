"""Keeps every call of a mixed-precision run, with its operands and results, so that it can be repeated."""

from __future__ import annotations

from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import optimizer as optimizers

from ...model.accuracy import CallSite
from ..eager.calls import call_name
from ..emulation.math_modes import math_mode
from ..internals.compat import NARROW_DTYPES, C
from ..internals.dispatcher import unobserved
from ..internals.ops import Args, Kwargs, Op, tensors_among, tensors_at
from ..internals.storage import storage_of
from .plan import Format
from .rng import Source, generator_of, is_random, state_of
from .sites import Locator, in_backward
from .upcast import map_arguments, targets

_BACKWARD_CALLS = ("backward", "grad")
_CASTS = frozenset("to float half bfloat16 type type_as contiguous".split())


class Held:
    """A tensor as it was at one moment, and where it lay in memory. It is copied only if that is overwritten.

    `affected`: half precision had a part in it.
    """

    __slots__ = ("_nbytes", "address", "affected", "layout", "storage", "tensor")

    def __init__(self, tensor: torch.Tensor, affected: bool = False) -> None:
        self.tensor, self.affected = tensor.detach(), affected
        self.storage = storage_of(tensor)  # Kept alive, so that its address names it for good.
        self._nbytes = -1 if self.storage is None else self.storage.nbytes()
        self.address, self.layout = _address(tensor), _layout(tensor)

    @property
    def is_intact(self) -> bool:
        """Sharded training frees a weight's memory behind its back."""
        return self.storage is None or self.storage.nbytes() >= self._nbytes


@dataclass(slots=True)
class TapedCall:
    """One call that ran an operator. `args` and `kwargs` have a `Held` for each tensor.

    - `results`: by their position among all that it gave; views of its operands are left out.
    - `written`: the addresses of the operands' memory that it wrote.
    - `in_half`: one of its operators read or gave half precision, or rounded as much in TF32.
    - `generator`: the one that it drew from, and its state before.
    """

    func: Any
    args: Args
    kwargs: Kwargs
    site: CallSite = field(init=False)
    operands: list[Held] | None = None
    results: dict[int, Held] = field(default_factory=dict)
    written: set[int | None] = field(default_factory=set)
    in_half: bool = False
    is_repeatable: bool = True
    generator: tuple[Source, torch.Tensor] | None = None

    def in_own_form(self, args: Args, results: list[torch.Tensor]) -> list[torch.Tensor]:
        """The results of this call, or of its twin. Of an assignment, only the assigned part is kept."""
        return [_assigned_part(args)] if self.func is _assign else results


class Watcher:
    """Follows a run under any plan. The n-th call of a site on its `path` is the twin of the n-th in another run."""

    def __init__(self, locator: Locator) -> None:
        self.path: list[CallSite] = []
        self.locator = locator
        self._counts: Counter[CallSite] = Counter()
        self._is_optimizing = False

    def hook(self, stack: ExitStack) -> None:
        def setting(state: bool) -> Any:
            return lambda *_: setattr(self, "_is_optimizing", state)

        stack.callback(optimizers.register_optimizer_step_pre_hook(setting(True)).remove)
        stack.callback(optimizers.register_optimizer_step_post_hook(setting(False)).remove)

    def call(self, run: Format, func: Any, args: Args, kwargs: Kwargs) -> Any:
        raise NotImplementedError

    def before_op(self, op: Op, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor]) -> None:
        """An operator that is no view is about to run."""

    def follows(self, func: Any) -> bool:
        """Tensors within `vmap` and its kin cannot be looked at from outside."""
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__", *_BACKWARD_CALLS) or self._is_optimizing or in_backward():
            return False
        return C._functorch.peek_interpreter_stack() is None

    def step(self, func: Any) -> tuple[CallSite, int]:
        site = self.locator.locate(call_name(func)).site
        if site.call not in _CASTS:  # Code often asks for a dtype before it casts.
            self.path.append(site)
        self._counts[site] += 1
        return site, self._counts[site]


def results_of(func: Any, args: Args, kwargs: Kwargs, result: Any) -> list[torch.Tensor]:
    return targets(func, args, kwargs) if result is None else tensors_among([result])


class Tape(Watcher):
    """`scalars` leads from each number that `item()` gave to its tensor.

    `dtype_from` leads from each site that ran in half precision to the one that must run in float32 to change that:
    itself, or, if it writes into a half-precision tensor, the tensor's maker.
    """

    def __init__(self, locator: Locator) -> None:
        super().__init__(locator)
        self.entries: dict[tuple[CallSite, int], TapedCall] = {}
        self.scalars: dict[float, Held] = {}
        self.dtype_from: dict[CallSite, CallSite] = {}
        self._makers: dict[int | None, CallSite] = {}
        self._held: dict[int | None, dict[Any, Held]] = defaultdict(dict)
        self._affected: set[int | None] = set()
        self._overwritten: set[int | None] = set()
        self._entry: TapedCall | None = None

    def hook(self, stack: ExitStack) -> None:
        super().hook(stack)
        stack.callback(self._before_undo)

    def call(self, run: Format, func: Any, args: Args, kwargs: Kwargs) -> Any:
        if not self.follows(func):
            return run(func, args, kwargs)
        entry = self._entry = TapedCall(func, args, kwargs)
        try:
            result = run(func, args, kwargs)
        finally:
            self._entry = None
        if isinstance(result, float) and entry.operands:
            self.scalars[result] = entry.operands[0]
        elif results := results_of(func, args, kwargs, result):
            entry.site, count = self.step(func)
            if entry.operands is not None:
                with unobserved():
                    self._finish(entry, entry.in_own_form(args, results))
                if entry.results:
                    self.entries[entry.site, count] = entry
        return result

    def before_op(self, op: Op, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor]) -> None:
        if (entry := self._entry) is not None:
            if entry.operands is None:
                self._begin(entry)
            entry.in_half = entry.in_half or any(tensor.dtype in NARROW_DTYPES for tensor in tensors)
            entry.in_half = entry.in_half or math_mode(op, args) == "tf32"
            entry.is_repeatable &= "c10d" not in op.name
            if entry.generator is None and is_random(op.overload):
                source = generator_of(args, kwargs)
                entry.generator = source, state_of(source)
        if op.writes or op.quiet_writes:
            for tensor in tensors_at(op.writes + op.quiet_writes, args, kwargs):
                address = _address(tensor)
                if entry is not None:
                    entry.written.add(address)
                self._overwritten.add(address)
                self._copy_out(address)

    def _copy_out(self, address: int | None) -> None:
        for held in self._held.pop(address, {}).values():
            held.tensor = held.tensor.clone() if held.is_intact else held.tensor

    def _before_undo(self) -> None:
        """Inputs and buffers are about to get their old values back."""
        with unobserved():
            for address in self._overwritten - self._makers.keys():
                self._copy_out(address)
        self._held.clear()

    def _begin(self, entry: TapedCall) -> None:
        if entry.func is torch.Tensor.__setitem__ and _assigns_to_view(entry.args):
            # Or else a loop that fills a buffer would have all of it copied at each step.
            entry.func, entry.args = _assign, (_assigned_part(entry.args), entry.args[2])
        operands: list[Held] = []

        def hold(item: Any) -> Any:
            if isinstance(item, torch.Tensor):
                operands.append(item := self._hold(item))
            return item

        entry.args, entry.kwargs = map_arguments(hold, entry.args, entry.kwargs)
        entry.operands = operands
        entry.is_repeatable = all(held.storage is not None or held.tensor.is_sparse for held in operands)

    def _finish(self, entry: TapedCall, results: list[torch.Tensor]) -> None:
        operands = entry.operands or []
        given = {held.address for held in operands}
        entry.written &= given
        entry.in_half = entry.in_half or any(tensor.dtype in NARROW_DTYPES for tensor in results)
        is_affected = entry.in_half or any(held.affected for held in operands)
        for position, tensor in enumerate(results):
            address = _address(tensor)
            if address is None or address not in given or address in entry.written:
                if is_affected and address is not None:
                    self._affected.add(address)
                entry.results[position] = self._hold(tensor)
                if address not in given:
                    self._makers[address] = entry.site
                if entry.in_half and tensor.is_floating_point():
                    maker = self._makers.get(address) if tensor.dtype in NARROW_DTYPES else entry.site
                    self.dtype_from.setdefault(entry.site, maker or entry.site)

    def _hold(self, tensor: torch.Tensor) -> Held:
        if (address := _address(tensor)) is None:
            return Held(tensor)
        known, key = self._held[address], (tensor.dtype, tensor.is_conj(), _layout(tensor))
        if key not in known:
            known[key] = Held(tensor, address in self._affected)
        return known[key]


def _address(tensor: torch.Tensor) -> int | None:
    storage = storage_of(tensor)
    return None if storage is None else storage._cdata


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Size, strides and offset, counted in real numbers."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return ()
    if tensor.is_complex():
        return (*tensor.shape, 2), (*(2 * step for step in tensor.stride()), 1), 2 * tensor.storage_offset()
    return tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


def _assigns_to_view(args: Args) -> bool:
    index = args[1] if isinstance(args[1], tuple) else (args[1],)
    return all(part is None or part is ... or type(part) in (int, slice) for part in index)


def _assigned_part(args: Args) -> torch.Tensor:
    return args[0].detach()[args[1]]


def _assign(part: torch.Tensor, value: Any) -> torch.Tensor:
    part[...] = value
    return part

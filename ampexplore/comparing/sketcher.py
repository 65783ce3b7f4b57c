"""Watches a rerun, and keeps a sketch of each value and of its gradient."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from ..diagnose.reruns import Reruns
from ..model.accuracy import CallSite
from ..model.dtypes import name_of
from ..model.recording import Recording
from ..model.sketches import Sketch, SketchedRun
from ..recorder.eager.calls import call_name
from ..rerun.custom_functions import FunctionApply
from ..rerun.plan import Format, SitePlan
from ..rerun.rerun import Rerun
from ..rerun.rng import Source, generator_of, is_random, state_of
from ..rerun.sites import is_outside_torch, users_frames
from ..rerun.upcast import targets
from ..rerun.watcher import Watcher, results_of
from ..runtime.internals import frames
from ..runtime.internals.autograd import function_of, in_backward
from ..runtime.internals.dispatcher import unobserved
from ..runtime.internals.modes import torch_function_off
from ..runtime.internals.ops import Args, Kwargs, Op, tensors_among, tensors_at
from ..runtime.internals.storage import storage_of
from ..runtime.internals.tensors import base_of
from ..runtime.internals.transforms import is_in_transform, outside_transforms, unwrapped
from ..runtime.memory.room import Room
from ..runtime.program.undo import Undo
from ..runtime.stats.distance import Later, squares_later
from ..runtime.stats.projection import Projection, project_later
from .ending import add_results, as_matrix, shape_of
from .left_gradients import LeftGradients
from .state import State, Write

_VIEW_PROPERTIES = frozenset("T mT H mH data real imag".split())
_QUERIES = frozenset("size dim numel stride is_contiguous is_floating_point len".split())
_REORDERS = frozenset("transpose permute movedim moveaxis swapaxes swapdims mT T".split())
_PLAIN_TYPES, _LONGEST_ARGUMENT = (bool, int, float, str), 8

# By id: a named tensor, its projection and its sum of squares.
Known = dict[int, tuple[torch.Tensor, Later[Projection], Later[float]]]


class Sketcher(Watcher):
    """`known` is shared by all runs, so that weights are read once.

    `sources` has, by id, the tensors whose values this run takes in place of the user's.
    """

    sees_into_transforms = True

    def __init__(self, runs: Reruns, plan: SitePlan, known: Known, sources: Mapping[int, torch.Tensor]) -> None:
        super().__init__(runs.locator)
        self.run = SketchedRun()
        self._names, self._masks, self._default = runs.program.names, runs.masks, plan.default
        self._known, self._sources = known, sources
        self._positions = WeakIdKeyDictionary()
        self._writers: dict[StorageWeakRef, int] = {}
        self._orders: dict[Sketch, list[int]] = {}  # Of the values whose axes were put in another order.
        self._hooks, self._hooked = ExitStack(), set[int]()
        self._computes = False
        self._generator: tuple[Source, bytes] | None = None
        self._drawn_from: set[bytes] = set()
        self._unread: list[Callable[[], None]] = []  # Each fills in a sketch, once the device has been waited for.
        self._makers: dict[str, tuple[int, ...]] = {}  # Of each output, the value that it is.
        self._call: tuple[Any, Args, Kwargs] = (None, (), {})  # The one that is being made.
        self._write: Write | None = None  # That call, once one of its ops has written.
        self._step = Write(CallSite("", "step", None, None))  # The optimizer's, with the gradients that it is given.

    def prepare(self, recording: Recording, room: Room, undo: Undo) -> None:
        with unobserved():
            self.state = State(self._names, self._sources)
        self._left = LeftGradients(self._names, self._default.stand_ins if self._default else None)

    def hook(self, stack: ExitStack) -> None:
        stack.callback(register_optimizer_step_pre_hook(self._before_step).remove)
        super().hook(stack)
        stack.enter_context(self._hooks)

    def function(self, run: Format, func: FunctionApply, args: Args, kwargs: Kwargs) -> Any:
        """Within a custom Function, the calls are given the stand-ins of its operands, and must know them."""
        if is_in_transform() or not self.follows(func):
            return run(func, args, kwargs)
        site = self.locator.locate(func.__name__).site
        with torch_function_off():
            positions = [self._read(tensor, site)[0] for tensor in tensors_among(args, kwargs.values())]

        def entered(_: type, /, *args: Any, **kwargs: Any) -> Any:
            for tensor, position in zip(tensors_among(args, kwargs.values()), positions, strict=False):
                self._positions[tensor] = position
            return func(*args, **kwargs)

        return run(FunctionApply(entered, func.cls), args, kwargs)

    def follows(self, func: Any) -> bool:
        name = call_name(func)
        return name not in _QUERIES and super().follows(None if name in _VIEW_PROPERTIES else func)

    def call(self, run: Format, func: Any, args: Args, kwargs: Kwargs) -> Any:
        self._computes, self._generator = False, None
        self._call, self._write = (func, args, kwargs), None
        access = getattr(func, "__name__", "")
        if access == "__set__" and call_name(func) == "data":
            self._note_write(args[:2])
        if access in ("__get__", "__set__") and call_name(func) in ("grad", "_grad") and not self._is_optimizing:
            return self._access_gradient(run, func, args, kwargs)
        if access == "backward":
            with unobserved():
                self._left.before_backward()
        if not self.follows(func):
            result = run(func, args, kwargs)
            if in_backward() and (state := self._draw()) and state not in self._drawn_from:
                self.run.redrawn = self.run.redrawn or self.locator.locate(call_name(func)).site
            return result
        site = self.locator.locate(call_name(func)).site
        with outside_transforms():
            given = [unwrapped(tensor)[0] for tensor in tensors_among(args, kwargs.values())]
            operands = tuple(position for tensor in given for position in self._read(tensor, site))
        result = run(func, args, kwargs)
        if state := self._draw():
            self._drawn_from.add(state)
        if "empty" in site.call:
            return result
        with outside_transforms():
            is_written = bool(targets(func, args, kwargs))
            for tensor, order in map(unwrapped, results_of(func, args, kwargs, result)):
                sketch = self._sketch(tensor, site, operands, moves=not self._computes, random=bool(state))
                sketch.arguments, sketch.has_line = _plain_arguments(args, kwargs), _has_line()
                is_given_back = bool(given) and tensor is given[0] and not is_written and not self._computes
                if is_given_back and len(operands) == len(given):
                    same = self.run.values[operands[0]]
                    sketch.axis, sketch.shape = same.axis, same.shape
                    self._unread.append(partial(_share_rows, sketch, same))
                else:
                    self._project(sketch, tensor, order)
                position = self._add(tensor, sketch)
                if self._write:
                    self._write.operands = (position,)
                if is_written and (storage := storage_of(tensor)) is not None:
                    self._writers[StorageWeakRef(storage)] = position
        return result

    def _access_gradient(self, run: Format, func: Any, args: Args, kwargs: Kwargs) -> Any:
        result = run(func, args, kwargs)
        if func.__name__ == "__set__":
            self._left.note_set(args[0], Write(self.locator.locate("grad").site, has_line=_has_line()))
        else:
            with unobserved():
                self._left.note_read(args[0], result)
        return result

    def _project(self, sketch: Sketch, tensor: torch.Tensor, order: list[int]) -> None:
        """`order` puts the axes that `vmap` maps over first, as those of a batch are."""
        with unobserved():
            if order != sorted(order):
                tensor, self._orders[sketch] = tensor.detach().permute(order), order
                sketch.shape = tuple(tensor.shape)
            sketch.axis = self._axis(sketch)
            projection = project_later(tensor, sketch.axis, edge=self._masks.edge_of_site(sketch.site))
        self._unread.append(partial(_fill_in, sketch, projection))

    def before_op(self, op: Op, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor]) -> None:
        self._computes |= op.kind == "op" and not op.copies
        if op.writes or op.quiet_writes:
            self._note_write(tensors_at(op.writes + op.quiet_writes, args, kwargs))
        if self._generator is None and is_random(op.overload):
            source = generator_of(args, kwargs)
            self._generator = source, state_of(source).numpy().tobytes()

    def note_outputs(self, outputs: dict[str, torch.Tensor]) -> None:
        stand_ins = self._default.stand_ins if self._default else None
        with unobserved():
            self._makers = {name: self._last_seen(tensor)[-1:] for name, tensor in outputs.items()}
            self._left.end()
            if stand_ins:
                self.state.end(stand_ins.current, self._maker, is_all_written=stand_ins.on_host)
            else:
                self.state.end(lambda tensor: tensor, self._maker, is_all_written=False)

    def finish(self, result: Rerun, scale: float) -> SketchedRun:
        """`result` is on the host, and `scale` is that of the loss."""
        with unobserved():
            for fill_in in self._unread:
                fill_in()
        self._unread.clear()
        for value in self.run.values:
            if value.gradient is not None and scale != 1:
                value.gradient = value.gradient / scale
        add_results(self.run, result, self._masks, self._makers)
        with unobserved():
            self.run.values += self.state.sketches(keeps_whole=self._default is None)
            if result.ran_own_backward:
                self._left.add_to(self.run, keeps_whole=self._default is None)
        self.state.forget_results()
        return self.run

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        """The calls within an optimizer are not followed, so its step counts as one, with its settings."""
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        given = [(weight, weight.grad) for weight in weights]
        gradients = [gradient for _, gradient in given if gradient is not None]
        with unobserved():
            self._left.note_step(given, optimizer)
            self.state.note_optimizer(optimizer)
            operands = tuple(position for gradient in gradients for position in self._last_seen(gradient)[-1:])
        settings = _plain_arguments((), {**optimizer.param_groups[0], "optimizer": type(optimizer).__name__})
        self._step = Write(self.locator.locate("step").site, settings, operands)

    def _note_write(self, tensors: Iterable[torch.Tensor]) -> None:
        func, args, kwargs = self._call
        if self._is_optimizing:
            self._write = self._step
        elif self._write is None:
            site = self.locator.locate(call_name(func) if func else "").site
            self._write = Write(site, _plain_arguments(args, kwargs), has_line=_has_line())
        with unobserved():
            for tensor in tensors:
                self.state.before_write(tensor, self._write)
                if not (self._is_optimizing or in_backward()):
                    self._left.before_write(tensor, self._write)

    def _maker(self, tensor: torch.Tensor) -> Write | None:
        """The call that gave a tensor, if the run has made or written it."""
        found = self._last_seen(tensor)[-1:]
        if not found or (value := self.run.values[found[0]]).is_leaf or value.moves:
            return None
        return Write(value.site, value.arguments, found, value.has_line)

    def _draw(self) -> bytes | None:
        """The generator's state before the call, if it has drawn. Attention is tagged as random without dropout too."""
        if self._generator is None:
            return None
        source, before = self._generator
        with outside_transforms(), unobserved():
            return before if state_of(source).numpy().tobytes() != before else None

    def _last_seen(self, tensor: torch.Tensor) -> tuple[int, ...]:
        """The value that a tensor was when it was last seen, and a later write into its memory."""
        position = self._positions.get(tensor)
        if position is None and (base := base_of(tensor)) is not None and base.shape == tensor.shape:
            position = self._positions.get(base)
        if position is None:
            return ()
        storage = storage_of(tensor) if self._writers else None
        writer = -1 if storage is None else self._writers.get(StorageWeakRef(storage), -1)
        return (position, writer) if writer > position else (position,)

    def _found(self, tensor: torch.Tensor) -> tuple[int, ...]:
        """The same for a tensor that is being read. A Function's result gets its history only after its call."""
        found = self._last_seen(tensor)
        if found and tensor.requires_grad and found[0] not in self._hooked and not tensor.is_leaf:
            value = self.run.values[found[0]]
            value.backward = _backward_of(tensor, value.site)
            self._watch_gradient(tensor, found[0])
        return found

    def _read(self, tensor: torch.Tensor, site: CallSite) -> tuple[int, ...]:
        if found := self._found(tensor):
            return found
        name, role = self._names.of(tensor)
        sketch = self._sketch(tensor, site, (), name=name, role=role or "constant", trains=tensor.requires_grad)
        source = self._sources.get(id(tensor), tensor)
        if (entry := self._known.get(id(source))) is None:
            with unobserved():
                edge = self._masks.edge_of_given(name)
                entry = source, project_later(as_matrix(source, sketch), edge=edge), squares_later(source)
            if role in ("parameter", "buffer"):
                self._known[id(source)] = entry
        self._unread.append(partial(_fill_in_given, sketch, *entry[1:]))
        return (self._add(tensor, sketch),)

    def _sketch(self, tensor: torch.Tensor, site: CallSite, operands: tuple[int, ...], **facts: Any) -> Sketch:
        return Sketch(site, name_of(tensor.dtype), shape_of(tensor), operands, **facts)

    def _add(self, tensor: torch.Tensor, sketch: Sketch) -> int:
        position = self._positions[tensor] = len(self.run.values)
        self.run.values.append(sketch)
        if tensor.requires_grad and not tensor.is_leaf:
            self._watch_gradient(tensor, position)
        return position

    def _axis(self, sketch: Sketch) -> int:
        """The channels, after a convolution: so a row is a place in time or space, as it is after `linear`."""
        call, shape = sketch.site.call, sketch.shape
        if len(shape) < 3 or call in _REORDERS:
            return -1
        operands = (self.run.values[position] for position in sketch.operands)
        inherits = any(x.axis == 1 and len(x.shape) == len(shape) and x.shape[1] == shape[1] for x in operands)
        return 1 if inherits or call.startswith("conv") else -1

    def _watch_gradient(self, tensor: torch.Tensor, position: int) -> None:
        self._hooked.add(position)
        self._hooks.callback(tensor.register_hook(partial(self._note_gradient, self.run.values[position])).remove)

    def _note_gradient(self, sketch: Sketch, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            with outside_transforms(), unobserved():
                gradient = unwrapped(gradient)[0]
                if sketch in self._orders:
                    gradient = gradient.permute(self._orders[sketch])
                projection = project_later(gradient, sketch.axis, edge=None)
            self._unread.append(partial(_add_gradient, sketch, projection))


def _has_line() -> bool:
    return any(map(is_outside_torch, users_frames()))


def _plain_arguments(args: Args, kwargs: Kwargs) -> dict[str, str]:
    named = {f"argument {position}": item for position, item in enumerate(args, 1)} | kwargs
    return {name: repr(item) for name, item in named.items() if _is_plain(item)}


def _is_plain(item: Any) -> bool:
    if type(item) in (tuple, list):
        return 0 < len(item) <= _LONGEST_ARGUMENT and all(type(part) in _PLAIN_TYPES for part in item)
    return type(item) in _PLAIN_TYPES


def _fill_in(sketch: Sketch, projection: Later[Projection]) -> None:
    sketch.rows, sketch.masks, sketch.minus_infs = projection()


def _fill_in_given(sketch: Sketch, projection: Later[Projection], squares: Later[float]) -> None:
    sketch.rows, sketch.norm = projection().rows, math.sqrt(squares())


def _share_rows(sketch: Sketch, same: Sketch) -> None:
    sketch.rows = same.rows


def _add_gradient(sketch: Sketch, projection: Later[Projection]) -> None:
    rows = projection().rows
    sketch.gradient = rows if sketch.gradient is None else sketch.gradient + rows


def _backward_of(tensor: torch.Tensor, forward: CallSite) -> CallSite | None:
    function = function_of(tensor.grad_fn)
    backward = getattr(function, "backward", None)
    code = getattr(getattr(backward, "__wrapped__", backward), "__code__", None)
    if function is None or code is None or frames.owner(code.co_filename) not in ("user", "library"):
        return None
    line = min((line for _, _, line in code.co_lines() if line and line > code.co_firstlineno), default=None)
    return CallSite(forward.module, f"{function.__name__}.backward", code.co_filename, line or code.co_firstlineno)

"""Watches a rerun, and keeps a sketch of each value and of its gradient."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.weak import WeakIdKeyDictionary

from ..analysis.compare.rows import agree
from ..diagnose.results import failure_of
from ..model.accuracy import CallSite
from ..model.dtypes import name_of
from ..model.sketches import Sketch, SketchedRun
from ..recorder.eager.calls import call_name
from ..rerun.plan import Format
from ..rerun.rerun import Rerun
from ..rerun.rng import Source, generator_of, is_random, state_of
from ..rerun.sites import Locator, in_backward, is_outside_torch, users_frames
from ..rerun.upcast import targets
from ..rerun.watcher import Watcher, results_of
from ..runtime.internals import frames
from ..runtime.internals.compat import C
from ..runtime.internals.dispatcher import unobserved
from ..runtime.internals.ops import Args, Kwargs, Op, tensors_among
from ..runtime.internals.storage import storage_of
from ..runtime.program.program import Program
from ..runtime.stats.distance import Later, chunks, plain, squares_later
from ..runtime.stats.projection import Projection, project, project_later

_VIEW_PROPERTIES = frozenset("T mT H mH data real imag".split())
_QUERIES = frozenset("size dim numel stride is_contiguous is_floating_point len".split())
_REORDERS = frozenset("transpose permute movedim moveaxis swapaxes swapdims mT T".split())

# By id: a named tensor, its projection and its sum of squares.
Known = dict[int, tuple[torch.Tensor, Later[Projection], Later[float]]]
Projections = dict[int, Later[Projection]]  # Of one tensor, by axis.


class Sketcher(Watcher):
    """`known` is shared by all runs, so that weights are read once.

    `sources` has, by id, the tensors whose values this run takes in place of the user's.
    """

    def __init__(self, program: Program, locator: Locator, known: Known, sources: Mapping[int, torch.Tensor]) -> None:
        super().__init__(locator)
        self.run = SketchedRun()
        self._names, self._known, self._sources = program.names, known, sources
        self._positions = WeakIdKeyDictionary()
        self._writers: dict[StorageWeakRef, int] = {}
        self._hooks, self._hooked = ExitStack(), set[int]()
        self._computes = False
        self._generator: tuple[Source, bytes] | None = None
        self._drawn_from: set[bytes] = set()
        self._unread: list[Callable[[], None]] = []  # Each fills in a sketch, once the device has been waited for.
        self._of_outputs: dict[str, Projections] = {}

    def hook(self, stack: ExitStack) -> None:
        super().hook(stack)
        stack.enter_context(self._hooks)

    def follows(self, func: Any) -> bool:
        name = call_name(func)
        return name not in _QUERIES and super().follows(None if name in _VIEW_PROPERTIES else func)

    def call(self, run: Format, func: Any, args: Args, kwargs: Kwargs) -> Any:
        self._computes, self._generator = False, None
        if not self.follows(func):
            result = run(func, args, kwargs)
            if in_backward() and (state := self._draw()) and state not in self._drawn_from:
                self.run.redrawn = self.run.redrawn or self.locator.locate(call_name(func)).site
            return result
        site, given = self.locator.locate(call_name(func)).site, tensors_among(args, kwargs.values())
        with C.DisableTorchFunction():
            operands = tuple(position for tensor in given for position in self._read(tensor, site))
        result = run(func, args, kwargs)
        if state := self._draw():
            self._drawn_from.add(state)
        if "empty" in site.call:
            return result
        with C.DisableTorchFunction():
            written = targets(func, args, kwargs)
            for tensor in results_of(func, args, kwargs, result):
                sketch = self._sketch(tensor, site, operands, moves=not self._computes, random=bool(state))
                sketch.arguments = _plain_arguments(args, kwargs)
                sketch.has_line = any(map(is_outside_torch, users_frames()))
                is_given_back = bool(given) and tensor is given[0] and not written and not self._computes
                if is_given_back and len(operands) == len(given):
                    same = self.run.values[operands[0]]
                    sketch.axis = same.axis
                    self._unread.append(partial(_share_rows, sketch, same))
                else:
                    sketch.axis = self._axis(sketch)
                    with unobserved():
                        self._unread.append(partial(_fill_in, sketch, project_later(tensor, sketch.axis)))
                position = self._add(tensor, sketch)
                if written and (storage := storage_of(tensor)) is not None:
                    self._writers[StorageWeakRef(storage)] = position
        return result

    def before_op(self, op: Op, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor]) -> None:
        self._computes |= op.kind == "op" and not op.copies
        if self._generator is None and is_random(op.overload):
            source = generator_of(args, kwargs)
            self._generator = source, state_of(source).numpy().tobytes()

    def note_outputs(self, outputs: dict[str, torch.Tensor]) -> None:
        """An output is recognised among the values by its projections, which only its own device makes alike."""
        with unobserved():
            self._of_outputs = {name: _projections_of(self.run, tensor) for name, tensor in outputs.items()}

    def finish(self, result: Rerun, scale: float) -> SketchedRun:
        """`scale` is that of the loss."""
        with unobserved():
            for fill_in in self._unread:
                fill_in()
        self._unread.clear()
        for value in self.run.values:
            if value.gradient is not None and scale != 1:
                value.gradient = value.gradient / scale
        add_results(self.run, result, self._of_outputs)
        return self.run

    def _draw(self) -> bytes | None:
        """The generator's state before the call, if it has drawn. Attention is tagged as random without dropout too."""
        if self._generator is None:
            return None
        source, before = self._generator
        with unobserved():
            return before if state_of(source).numpy().tobytes() != before else None

    def _found(self, tensor: torch.Tensor) -> tuple[int, ...]:
        """The value that a tensor was when it was last seen, and a later write into its memory."""
        position = self._positions.get(tensor)
        if position is None and tensor._base is not None and tensor._base.shape == tensor.shape:
            position = self._positions.get(tensor._base)
        if position is None:
            return ()
        value = self.run.values[position]
        if tensor.requires_grad and position not in self._hooked and not tensor.is_leaf:
            value.backward = _backward_of(tensor, value.site)  # A Function's result gets its history afterwards.
            self._watch_gradient(tensor, position)
        storage = storage_of(tensor) if self._writers else None
        writer = -1 if storage is None else self._writers.get(StorageWeakRef(storage), -1)
        return (position, writer) if writer > position else (position,)

    def _read(self, tensor: torch.Tensor, site: CallSite) -> tuple[int, ...]:
        if found := self._found(tensor):
            return found
        name, role = self._names.of(tensor)
        sketch = self._sketch(tensor, site, (), name=name, role=role or "constant", trains=tensor.requires_grad)
        source = self._sources.get(id(tensor), tensor)
        if (entry := self._known.get(id(source))) is None:
            with unobserved():
                entry = source, project_later(_as_matrix(source, sketch)), _squares_in_pieces(source)
            if role in ("parameter", "buffer"):
                self._known[id(source)] = entry
        self._unread.append(partial(_fill_in_given, sketch, *entry[1:]))
        return (self._add(tensor, sketch),)

    def _sketch(self, tensor: torch.Tensor, site: CallSite, operands: tuple[int, ...], **facts: Any) -> Sketch:
        return Sketch(site, name_of(tensor.dtype), _shape(tensor), operands, **facts)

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
            with unobserved():
                projection = project_later(gradient, sketch.axis, has_masks=False)
            self._unread.append(partial(_add_gradient, sketch, projection))


def _plain_arguments(args: Args, kwargs: Kwargs) -> dict[str, str]:
    named = {f"argument {position}": item for position, item in enumerate(args, 1)} | kwargs
    return {name: repr(item) for name, item in named.items() if type(item) in (bool, int, float, str)}


def add_results(run: SketchedRun, result: Rerun, of_outputs: Mapping[str, Projections] | None = None) -> None:
    """Add a rerun's outputs as values, and its gradients to those that came from outside."""
    with unobserved():
        trained = [value for value in run.values if value.is_leaf and value.name in result.gradients]
        gradients = [project_later(_as_matrix(result.gradients[v.name], v), has_masks=False) for v in trained]
        for value, gradient in zip(trained, gradients, strict=True):
            value.gradient = gradient().rows
        for name, tensor in result.outputs.items():
            operands = _maker(run, tensor, of_outputs[name] if of_outputs else _projections_of(run, tensor))
            site = run.values[operands[-1]].site if operands else CallSite("", "return", None, None)
            sketch = Sketch(site, name_of(tensor.dtype), _shape(tensor), operands, "output", name, moves=True)
            sketch.rows, sketch.masks, sketch.minus_infs = project(tensor, exactly=True)
            run.values.append(sketch)
    run.failure = failure_of(result)
    run.leak = result.leak or next(iter(result.left_narrow), None)


def mark_overflows(run: SketchedRun, float32: SketchedRun) -> None:
    """Minus infinity is a mask only as far as the float32 run has masks in the same value."""
    for value, wide in zip(run.values, run.counterparts(float32), strict=True):
        if wide and value.minus_infs > wide.masks:
            value.rows.fill(math.inf)  # In place, since the calls that give the tensor back as it is share them.


def _projections_of(run: SketchedRun, output: torch.Tensor) -> Projections:
    shape = _shape(output)
    return {axis: project_later(output, axis) for axis in {value.axis for value in run.values if value.shape == shape}}


def _maker(run: SketchedRun, output: torch.Tensor, projections: Projections) -> tuple[int, ...]:
    """The last value with an output's numbers; for one that came through Python, the last of all."""
    made = [(position, value) for position, value in enumerate(run.values) if value.role != "output"]
    for position, value in reversed(made):
        if value.shape == _shape(output) and agree(value.rows, projections[value.axis]().rows, 1e-6):
            return (position,)
    return (made[-1][0],) if made else ()


def digest(tensor: torch.Tensor) -> str:
    """Equal for equal numbers, whatever their dtypes."""
    total = 0
    for part in chunks(tensor):
        total = zlib.crc32((part.cpu().double() + 0).nan_to_num(math.nan, math.inf, -math.inf).numpy().data, total)
    return f"{total:08x}"


def _shape(tensor: torch.Tensor) -> tuple[int, ...]:
    if tensor.is_nested or hasattr(tensor, "to_local"):
        with unobserved():
            return tuple(plain(tensor).shape)
    return tuple(tensor.shape)


def _as_matrix(tensor: torch.Tensor, sketch: Sketch) -> torch.Tensor:
    return tensor.detach().flatten(1) if sketch.role == "parameter" and tensor.dim() > 2 else tensor


def _squares_in_pieces(tensor: torch.Tensor) -> Later[float]:
    readings = [squares_later(part.float()) for part in chunks(tensor)]
    return lambda: sum(read() for read in readings)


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
    function = getattr(tensor.grad_fn, "_forward_cls", None)
    backward = getattr(function, "backward", None)
    code = getattr(getattr(backward, "__wrapped__", backward), "__code__", None)
    if function is None or code is None or frames.owner(code.co_filename) not in ("user", "library"):
        return None
    line = min((line for _, _, line in code.co_lines() if line and line > code.co_firstlineno), default=None)
    return CallSite(forward.module, f"{function.__name__}.backward", code.co_filename, line or code.co_firstlineno)

"""Notes what the checks need to know beyond the ops."""

from __future__ import annotations

import functools
import linecache
import math
import re
import sys
import weakref
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import islice, takewhile
from types import FrameType
from typing import Any

import torch
from torch.optim import optimizer as optimizers

from ...model.dtypes import HALVES
from ...model.evidence import Event, EventKind, FunctionCall, Method, Output, Region, StaleCast
from ...model.graph import Node, Site, Stage
from .. import decorators, frames
from ..compat import address_of, patched, unobserved
from ..ops import Args, Kwargs, Op, tensors_among, tensors_at
from ..run import Run
from ..structures import all_tensors, map_tensors
from .calls import Steps
from .ranges import has_plain_values
from .witness import Listener, ScalerMethod, Witness

_EXACT_WHOLE_NUMBERS = {"bfloat16": 256, "float16": 2048}
_STEP = torch.amp.GradScaler.step.__code__
_MOST_PEAKS = 200
_NUMERIC = ("Tensor", "number", "float", "Optional[number]", "Optional[float]")


@dataclass(slots=True)
class _CachedWeight:
    weight: weakref.ref[torch.Tensor]
    memory: int
    writes: int


class EvidenceWitness(Witness):
    """Values are measured only where the recorder has already found them non-finite, large or overwritten."""

    def hook(self, stack: ExitStack) -> None:
        self._evidence = self.recording.evidence
        self._refused: dict[Node, dict[str, float]] = {}
        self._methods: dict[type, tuple[Method | None, Method | None]] = {}
        self._cached: dict[str, _CachedWeight] = {}
        self._writes: dict[int, list[str]] = {}
        self._hook_regions(stack)
        stack.callback(optimizers.register_optimizer_step_pre_hook(lambda *_: self._event("optimizer")).remove)

    def listener(self, op: Op) -> Listener | None:
        if op.base == "_to_copy":
            return self._on_cast
        scalars = self._evidence.scalars
        slots = [(i, a.name) for i, a in enumerate(op.overload._schema.arguments) if str(a.type) in _NUMERIC]
        takes_numbers = not op.is_unary or len(slots) > 1
        if op.kind == "view" or not (takes_numbers or op.writes):
            return None

        def listen(node: Node, args: Args, kwargs: Kwargs, result: Any) -> None:
            for index, name in slots:
                given = args[index] if index < len(args) else kwargs.get(name)
                if type(given) is float or type(given) is int:
                    scalars.setdefault(node.id, {})[name] = float(given)
            if op.writes and self._writes:
                for tensor in tensors_at(op.writes, args, kwargs):
                    self._writes.get(address_of(tensor), []).append(node.id)

        return listen

    def on_raise(self, node: Node, args: Args, kwargs: Kwargs) -> None:
        numbers = [given for given in (*args, *kwargs.values()) if type(given) in (int, float)]
        with suppress(OverflowError):
            self._refused[node] = {"value": float(max(numbers, key=abs))} if numbers else {}

    def on_function(self, node: Node, function: type[torch.autograd.Function], args: Args) -> None:
        if not node.op.endswith(".forward"):
            return
        if function not in self._methods:
            self._methods[function] = (
                decorators.read_method(function.forward),
                decorators.read_method(function.backward),
            )
        forward, backward = self._methods[function]
        if forward:
            has_ctx = function.setup_context is torch.autograd.Function.setup_context
            dtypes = tuple(value.dtype for value in node.inputs)
            position = len(self.recorder.nodes)
            call = FunctionCall(
                function.__name__, forward, backward, has_ctx, position, node.autocast, dtypes, node.call.site
            )
            self._evidence.functions.append(call)

    def before_scaler(self, method: ScalerMethod, scaler: torch.amp.GradScaler) -> None:
        # `step` calls `unscale_` itself.
        if scaler.is_enabled() and not any(f.f_code is _STEP for f in islice(frames.outward(sys._getframe()), 8)):
            self._event(method)

    def on_backward(self, steps: Steps) -> None:
        if self.recorder.calls.step() is None:
            self._evidence.events.append(Event("backward", len(self.recorder.nodes), self._site()))

    def finish(self, stage: Stage) -> None:
        evidence, values = self._evidence, self.recorder.values
        evidence.scalars |= {node.id: numbers for node, numbers in self._refused.items() if node.id and numbers}
        with unobserved():
            returned = [(name, values.read(t)) for name, t in all_tensors(self.run.outcome.output, "output")]
            values.ranges.fetch()
        evidence.outputs = [
            Output(name, v.producer, v.numel or 0, v.nonfinite or 0) for name, v in returned if v.producer
        ]
        methods = [method for pair in self._methods.values() for method in pair if method]
        places: tuple[Any, ...] = (
            *evidence.regions,
            *evidence.events,
            *methods,
            *(m.decorator for m in methods if m.decorator),
        )
        frames.add_sources({place.site for place in places}, self.recording.sources)

    def _event(self, kind: EventKind) -> None:
        if self.recorder.is_active_here():
            self._evidence.events.append(Event(kind, len(self.recorder.nodes), self._site()))

    def _site(self) -> Site | None:
        """None where the capture itself, and not the code, makes the call."""
        within = takewhile(lambda frame: frame.f_code is not Run.attempt.__code__, frames.outward(sys._getframe(1)))
        return frames.pick_sites((frame.f_code.co_filename, frame.f_lineno) for frame in within)[0]

    def _hook_regions(self, stack: ExitStack) -> None:
        init, enter, leave = torch.autocast.__init__, torch.autocast.__enter__, torch.autocast.__exit__
        wishes: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        opened: dict[int, list[Region]] = {}

        # The constructor turns a region off where its device is missing, and forgets what was asked.
        @functools.wraps(init)
        def init_region(
            region: Any, device_type: str, dtype: Any = None, enabled: bool = True, *a: Any, **k: Any
        ) -> None:
            init(region, device_type, dtype, enabled, *a, **k)
            wishes[region] = bool(enabled)

        def enter_region(region: Any) -> Any:
            if self.recorder.is_active_here() and (site := self._opened_at(sys._getframe(1))):
                enabled = wishes.get(region)
                if enabled is None:
                    enabled = region._enabled or not re.search("enabled|False", linecache.getline(*site))
                self._evidence.regions.append(Region(region.device, enabled, site, len(self.recorder.nodes)))
                opened.setdefault(id(region), []).append(self._evidence.regions[-1])
            return enter(region)

        def leave_region(region: Any, *exception: Any) -> Any:
            if opened.get(id(region)):
                # The node of a call that raised is added when the run is over.
                opened[id(region)].pop().end_node = None if any(exception) else len(self.recorder.nodes)
            return leave(region, *exception)

        for name, hook in (("__init__", init_region), ("__enter__", enter_region), ("__exit__", leave_region)):
            stack.enter_context(patched(torch.autocast, name, hook))

    def _opened_at(self, caller: FrameType) -> Site | None:
        """The `with` or decorator line of a region, unless torch opened it for its own ends."""
        for frame in frames.outward(caller):
            code = frame.f_code
            if code.co_name == "decorate_autocast":
                return decorators.decorator_line(frame.f_locals["func"], "autocast") or self._site()
            if frames.owner(code.co_filename) in ("user", "library"):
                return Site(code.co_filename, frame.f_lineno)
            if frames.owner(code.co_filename) == "torch" and code.co_name not in ("__enter__", "_fn", "inner"):
                return None
        return None

    def on_nonfinite(self, node: Node, op: Op, args: Args, kwargs: Kwargs, result: Any) -> None:
        results = tensors_among([result]) or tensors_at(op.writes, args, kwargs)
        tensor, value = next(pair for pair in zip(results, node.outputs, strict=True) if pair[1].nonfinite)
        if not (value.dtype.startswith(("float1", "float3", "float6", "bfloat")) and has_plain_values(tensor)):
            return
        top = float(tensor.amax())
        self._evidence.specials[node.id] = "nan" if math.isnan(top) else "+inf" if top == math.inf else "-inf"
        # A collective that one rank repeats would hang the others.
        repeatable = op.name.startswith("aten.") and not (
            op.writes or op.quiet_writes or op.random or "dropout" in op.base
        )
        is_origin = value.dtype == "float16" and not any(operand.nonfinite for operand in node.inputs)
        if is_origin and repeatable and len(self._evidence.peaks) < _MOST_PEAKS:
            with suppress(RuntimeError, NotImplementedError), torch.random.fork_rng([]):
                wide_args, wide_kwargs = map_tensors(_widened, (args, kwargs))
                if wide_kwargs.get("dtype") is torch.float16:
                    wide_kwargs = {**wide_kwargs, "dtype": torch.float32}
                again = tensors_among([op.overload(*wide_args, **wide_kwargs)])
                peak = float(again[node.outputs.index(value)].abs().amax())
                if math.isfinite(peak):
                    self._evidence.peaks[node.id] = peak

    def _on_cast(self, node: Node, args: Args, kwargs: Kwargs, result: torch.Tensor) -> None:
        if (after := node.outputs[0]).dtype not in HALVES:
            return
        source, before = args[0], node.inputs[0]
        if not self.recorder.values.ranges.has(before):  # It is fake, sparse or the like.
            return
        if node.reason == "autocast" and source.requires_grad and source.is_leaf:
            memory = address_of(source)
            self._cached[node.id] = _CachedWeight(weakref.ref(source), memory, len(self._writes.setdefault(memory, [])))
        elif _EXACT_WHOLE_NUMBERS[after.dtype] < (before.max_abs or 0) < 2**24 and not after.nonfinite:
            ends_are_whole = all(end is not None and end % 1 == 0 for end in (before.low, before.high))
            is_whole = ends_are_whole and not (source.is_floating_point() and bool(source.frac().any()))
            if is_whole and (moved := float((result.float() - source.float()).abs().amax())):
                self._evidence.whole[node.id] = moved

    def on_reuse(self, node: Node, operands: list[torch.Tensor]) -> None:
        """A write through `.data` moves no version counter, and a later one may restore the weight."""
        for tensor, value in zip(operands, node.inputs, strict=False):
            cached = self._cached.get(value.producer or "")
            if cached is None or (weight := cached.weight()) is None or weight.shape != tensor.shape:
                continue
            writes = self._writes[cached.memory][cached.writes :]
            if value.producer and (writes or address_of(weight) != cached.memory):
                fresh = weight.to(tensor.dtype).float()
                if gap := float((fresh - tensor.float()).norm()):
                    distance = gap / max(float(fresh.norm()), gap)
                    stale = StaleCast(node.id, value.producer, writes[-1] if writes else None, distance)
                    self._evidence.stale_casts.append(stale)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype is torch.float16 else tensor

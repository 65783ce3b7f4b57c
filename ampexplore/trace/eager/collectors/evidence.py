"""Notes what the checks need to know beyond the ops."""

from __future__ import annotations

import functools
import linecache
import re
import sys
import weakref
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import islice, takewhile
from types import FrameType
from typing import Any

import torch
from torch.optim import optimizer as optimizers

from ....model.evidence import Event, EventKind, FunctionCall, Method, Output, Region, StaleCast
from ....model.graph import Node, Site, Stage
from ...internals import decorators, frames
from ...internals.dispatcher import unobserved
from ...internals.hook_points import patched
from ...internals.ops import Args, Kwargs, Op
from ...program.run import Run
from ...stats.ranges import has_plain_values
from ..calls import Steps
from .base import Collector, Listener, ScalerMethod

_STEP = torch.amp.GradScaler.step.__code__
# The position of the divisor. Whether it holds a zero tells a division by zero from an overflow.
_DIVISORS = {"div": 1, "div_": 1, "addcdiv": 2, "addcdiv_": 2, "reciprocal": 0, "pow": 0}


class EvidenceCollector(Collector):
    def hook(self, stack: ExitStack) -> None:
        self._evidence = self.recording.evidence
        self._refused: dict[Node, dict[str, float]] = {}
        self._methods: dict[type, tuple[Method | None, Method | None]] = {}
        self._stale: list[tuple[StaleCast, torch.Tensor, torch.Tensor]] = []
        self._hook_regions(stack)
        stack.callback(optimizers.register_optimizer_step_pre_hook(lambda *_: self._event("optimizer")).remove)

    def listener(self, op: Op) -> Listener | None:
        if (slot := _DIVISORS.get(op.base)) is None:
            return None

        def count_zeros(at: int, args: Args, kwargs: Kwargs, result: torch.Tensor) -> None:
            divides = op.base != "pow" or (type(args[1]) in (int, float) and args[1] < 0)
            if result.dtype is torch.float16 and divides and isinstance(args[slot], torch.Tensor):
                self.recorder.values.ranges.count_zeros(args[slot], f"e{at}")

        return count_zeros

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
            position = len(self.recorder.log)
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
            self._evidence.events.append(Event("backward", len(self.recorder.log), self._site()))

    def finish(self, stage: Stage) -> None:
        evidence, ranges = self._evidence, self.recorder.values.ranges
        evidence.scalars = {node.id: numbers for node, numbers in self.recorder.arguments.scalars()}
        evidence.scalars |= {node.id: numbers for node, numbers in self._refused.items() if node.id and numbers}
        evidence.outputs = [
            Output(name, v.producer, v.numel or 0, v.nonfinite or 0) for name, v in self.recorder.returned if v.producer
        ]
        evidence.whole = {value.producer: moved for value, moved in ranges.moved.items() if value.producer}
        for node in stage.nodes if ranges.specials else ():
            value = next((value for value in node.outputs if value.nonfinite), None)
            if value in ranges.specials and node.kind != "view" and not value.dtype.startswith(("float8", "complex")):
                evidence.specials[node.id] = ranges.specials[value]
        evidence.zero_divisors = {i: count for i, count in ranges.zeros.items() if i in evidence.specials}
        for stale, gap, norm in self._stale if not ranges.lost else ():
            if distance := float(gap):
                evidence.stale_casts.append(replace(stale, distance=distance / max(float(norm), distance)))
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
            self._evidence.events.append(Event(kind, len(self.recorder.log), self._site()))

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
                self._evidence.regions.append(Region(region.device, enabled, site, len(self.recorder.log)))
                opened.setdefault(id(region), []).append(self._evidence.regions[-1])
            return enter(region)

        def leave_region(region: Any, *exception: Any) -> Any:
            if opened.get(id(region)):
                # The node of a call that raised is added when the run is over.
                opened[id(region)].pop().end_node = None if any(exception) else len(self.recorder.log)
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

    def on_reuse(self, node: Node, operands: list[torch.Tensor]) -> None:
        """A later write may restore the weight, so it is compared with its cached cast now."""
        values = self.recorder.values
        for tensor, value in zip(operands, node.inputs, strict=False):
            ref, version = self.recorder.cached_weights.get(value.producer or "", (None, None))
            if ref is None or (weight := ref()) is None or weight.shape != tensor.shape or not has_plain_values(weight):
                continue
            if value.producer and values.version(weight) != version:
                with unobserved():
                    fresh = weight.to(tensor.dtype).float()
                    stale = StaleCast(node.id, value.producer, values.last_writer(weight), 0.0)
                    self._stale.append((stale, (fresh - tensor.float()).norm(), fresh.norm()))

"""The dispatch mode that writes each op into the log."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ...errors import TorchTooDifferent, resting_on_torch
from ...model.dtypes import name_of
from ...model.graph import Call, Node, Reason, Scope, Site, Value, position_of
from ...runtime.autocast.cast_lists import LOWER
from ...runtime.internals.dispatcher import unobserved
from ...runtime.internals.keys import Caller
from ...runtime.internals.ops import Args, Kwargs, Op, tensors_among, tensors_at
from ...runtime.internals.ranks import local
from ...runtime.internals.structures import all_tensors, named_tensors
from ...runtime.program.dispatch import TransparentDispatchMode, call_kernel, python_kernel_key
from ...runtime.program.run import Run
from .arguments import Arguments, outline
from .calls import Calls, Pending
from .collectors.base import Collector, Listener
from .log import Log
from .sequence import Sequence
from .specs import invocation
from .values import Values

MOST_OPS = 500_000  # A training step of a 70B Llama has 21,000.

_NONE: list[torch.Tensor] = []
_Tensor = torch.Tensor


class Recorder(TransparentDispatchMode):
    """It reads no tensor's numbers: they are known only after `finish`.

    - `unrecorded` counts ops past the limit. `turned_off` says which features this torch lacks a part for.
    - `gradients`: each leaf, with the values that were stored in its `grad`.
    - `cached_weights`: by the id of a cast that autocast may cache, its weight and that weight's version.
    - `returned`: after `finish`, the tensors in the code's output, by name.
    - `exposures`: the lines that handed a tensor's address to other code.
    - `uses_threads`: the code has handed work to a thread, where no mode sees it.
    """

    def __init__(self, run: Run, with_function_mode: Callable[[], Any]) -> None:
        super().__init__(run.program.settings, run.kernels, run.undo)
        self.log = Log()
        self.values = Values(run.program.settings.device)
        self.sequence = Sequence(self.log)
        self.calls = Calls(self.sequence, run.program.site)
        self.arguments = Arguments()
        self.gradients: list[tuple[weakref.ref[torch.Tensor], list[Value]]] = []
        self.returned: list[tuple[str, Value]] = []
        self.seeds: set[Value] = set()
        self.exposures: list[Site | None] = []
        self.cached_weights: dict[str, tuple[Any, object]] = {}
        self.collectors: list[Collector] = []
        self.turned_off: dict[str, None] = {}
        self.uses_threads = False
        self.unrecorded = self._unseen_work = 0
        self._entries = self.log.entries
        self._listeners: dict[Op, list[Listener]] = {}
        self._device = run.program.settings.device
        self._with_function_mode = with_function_mode
        self._raised: dict[int, Node] = {}
        self._autocast_casts: dict[str, Call] = {}
        self._step_casts: list[int] = []
        self._stores: list[int] = []
        self._maybe_opaque: list[tuple[Node, Value, Value]] = []
        self._maybe_written: list[Node] = []
        self.undo.is_fresh, self.undo.follows_ops = self.values.is_fresh, False

    def observe(self, op: Op, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor], caller: Caller) -> Any:
        if len(self._entries) >= MOST_OPS:
            self.unrecorded, self.undo.follows_ops = self.unrecorded + 1, True
            return super().observe(op, args, kwargs, tensors, caller)
        if op.foreign:
            return self._observe_foreign(op, args, kwargs, tensors, caller)
        if self.exposures:
            self._record_unseen_writes(tensors)
        values = self.values
        inputs = values.read_all(tensors)
        outputs: list[Value] = []
        written = tensors_at(op.writes, args, kwargs) if op.writes else _NONE
        view = self._odd_operands(op, tensors, written) if written or values.has_blanks_or_rewritten_views else None
        for collector in self.collectors if written else ():
            collector.before_write(len(self._entries), op, args, kwargs)
        if op.asserts:
            values.ranges.send(tensors[0].device)
        try:
            result = TransparentDispatchMode.observe(self, op, args, kwargs, tensors, caller)
        except Exception as error:
            at = self._append(op, inputs, outputs, caller, None, None)
            self.note_refusal(error, self.log.nodes()[at], args, kwargs)
            raise
        reason = self._asker_of_cast(tensors[0], result) if op.base == "_to_copy" else None
        at = self._append(op, inputs, outputs, caller, reason, outline(op, args, kwargs))
        node_id = f"e{at}"
        if type(result) is _Tensor and not written and not kwargs.get("non_blocking"):
            outputs.append(values.made(op, node_id, result, inputs, tensors))
        else:
            outputs += self._results(
                op, node_id, tensors_among([result]) or written, inputs, tensors, written, args, kwargs
            )
        if view and self.calls.step() is None:
            self.sequence.view_used_by[node_id] = view
        if reason == "autocast":
            self._note_autocast_cast(at, tensors[0])
        elif (listed := self.kernels.running.listed) and listed.uncast and listed.policy == LOWER:
            self._find_reused_casts(at, inputs, tensors)
        if (listeners := self._listeners.get(op)) is None:
            listeners = self._listeners[op] = list(filter(None, (c.listener(op) for c in self.collectors)))
        for listener in listeners:
            listener(at, args, kwargs, result)
        return result

    def rearrange(self, op: Op, args: Args) -> Any:
        tensor = args[0]
        source, caller = self.values.undisturbed(tensor), self.callers.plain()
        if source is None or len(self._entries) >= MOST_OPS:
            return self.route(op, args, {}, caller)
        inputs = [source.value]
        outputs: list[Value] = []
        try:
            result = op.run(*args)
        except Exception as error:
            at = self._append(op, inputs, outputs, caller, None, None)
            self.note_refusal(error, self.log.nodes()[at], args, {})
            raise
        at = self._append(op, inputs, outputs, caller, None, ((tensor.stride(), *args[1:]), None))
        outputs.append(self.values.viewed(source, f"e{at}", result))
        if (listed := self.kernels.running.listed) and listed.uncast and listed.policy == LOWER:
            self._find_reused_casts(at, inputs, [tensor])
        return result

    def _results(
        self,
        op: Op,
        node_id: str,
        results: list[torch.Tensor],
        inputs: list[Value],
        operands: list[torch.Tensor],
        written: list[torch.Tensor],
        args: Args,
        kwargs: Kwargs,
    ) -> Iterator[Value]:
        for index, tensor in enumerate(results):
            is_scratch = op.has_scratch_results and index > 0
            is_in_flight = op.kind == "cast" and _is_in_flight(operands[-1], tensor, args, kwargs)
            is_written = any(tensor is other for other in written)
            value = self.values.made(
                op, node_id, tensor, inputs, operands, is_written, not (is_scratch or is_in_flight)
            )
            if is_scratch:
                self.values.never_measure(tensor)
            elif is_in_flight and (inputs[-1].dtype, inputs[-1].shape) == (value.dtype, value.shape):
                self.values.ranges.share(inputs[-1], value)
            yield value

    def _append(
        self, op: Op, inputs: list[Value], outputs: list[Value], caller: Caller, reason: Reason | None, arguments: Any
    ) -> int:
        """Log an op that has run or raised, and give its position."""
        calls, entries = self.calls, self._entries
        pending, listed, step = calls.thread.pending, self.kernels.running.listed, calls.step()
        call = (pending and pending.call) or calls.current(op.base, step)
        device = caller.autocast or (listed and self._device)
        autocast = name_of(torch.get_autocast_dtype(device)) if device else None
        forward_id = step.forward.id if step and step.forward and not step.done else None
        at, rule = len(entries), (listed.op, listed.policy) if listed else None
        entries.append((op, call, inputs, outputs, autocast, rule, forward_id, reason, arguments))
        if pending or step is None or step.keeps_graph:  # Otherwise the engine has turned autograd off.
            self.sequence.claim(at)
        if pending:
            if pending.last is None:
                self.arguments.calls[call] = invocation(pending.func, pending.args, pending.kwargs)
            pending.last = at
        if step and call is step.call:
            if step.leaf is not None and inputs and not step.done:
                self._stores.append(at)
                self.gradients.append((weakref.ref(step.leaf), outputs))
            if op.base == "_to_copy" and reason is None:
                self._step_casts.append(at)
        return at

    def finish(self, output: Any) -> list[Node]:
        """Fetch the numbers, and complete the nodes with what needed them or could wait.

        Gives the provisional nodes of unseen writes that did not happen.
        """
        with unobserved():
            self.returned = [(name, self.values.read(tensor)) for name, tensor in all_tensors(output, "output")]
            self.values.ranges.fetch()
        nodes = self.log.nodes()
        for node, before, after in self._maybe_opaque:
            if _differ(before, after):
                node.kind = "opaque"
        for at in self._stores:
            _place_store(nodes[at], nodes)
        for at in self._step_casts:
            _mark_if_the_engines(at, nodes)
        self.arguments.take_from(self.log)
        return [node for node in self._maybe_written if not _differ(node.inputs[0], node.outputs[0])]

    @contextmanager
    def optional(self, feature: str) -> Iterator[None]:
        """Around work that the stage can do without."""
        try:
            with resting_on_torch(feature):
                yield
        except TorchTooDifferent as refusal:
            self.turned_off[str(refusal)] = None

    def forget_collectors(self) -> None:
        self.collectors.clear()
        self._listeners.clear()

    def open_composite(self, op: Op, args: Args, kwargs: Kwargs, caller: Caller) -> Any:
        if op.foreign:
            return self._observe_foreign(op, args, kwargs, tensors_among(args, kwargs.values()), caller)
        thread = self.calls.thread
        with self.calls.inside(thread.scope, thread.pending or Pending(op.overload, args, kwargs)):
            return super().open_composite(op, args, kwargs, caller)

    def higher_order(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        caller = self.caller()
        with unobserved():
            node = self.boundary(f"higher_order.{func.name()}", func.name(), (args, kwargs), caller)
        self.sequence.claim(node)
        return self.through(node, lambda: func(*args, **kwargs), visible=False)

    def boundary(self, op: str, name: str, operands: Any, caller: Caller) -> Node:
        """The node of a custom Function or op, with a scope for the ops inside it."""
        step = self.calls.step()
        call = self.calls.written(name, step)
        call.scope = Scope("function", name, call.scope)
        inputs = [self.values.read(local(tensor)) for _, tensor in named_tensors(operands)]
        node = Node(op, call, inputs, kind="group", autocast=self.autocast_dtype(caller))
        if step and step.forward:
            node.forward_id = step.forward.id
        return node

    def through(self, node: Node, run: Callable[[], Any], visible: bool, written: Any = ()) -> Any:
        """Run what lies within a boundary, then record the boundary itself."""
        if len(self.log) >= MOST_OPS:
            return run()
        first, unseen_before = len(self.log), self._unseen_work
        try:
            with self.calls.inside(node.call.scope):
                result = run()
        except Exception as error:
            self.note_raised(error, node)
            raise
        self.log.add(node)
        visible = visible and self._unseen_work == unseen_before
        with unobserved():
            results = [local(tensor) for _, tensor in named_tensors(result)] or written
            makers = [self.values.maker(tensor) for tensor in results]
            node.after = tuple(maker for maker in makers if maker and position_of(maker) >= first)
            for tensor in results:
                before = self.values.current(tensor)
                value, explained = self.values.crossed(tensor, node.id)
                node.outputs.append(value)
                visible = visible and explained
                if before:  # A C++ extension may have written it since its last op.
                    self._maybe_opaque.append((node, before, value))
        if not visible:
            node.kind = "opaque"
        self._unseen_work = unseen_before
        self.sequence.claim(node)
        return result

    def expose(self, tensor: torch.Tensor, may_be_written: bool) -> None:
        """A tensor's address is being handed to code that no mode can follow."""
        with unobserved():
            self.values.expose(tensor)
            if may_be_written:
                self.undo.keep_exposed(tensor)
        self.exposures.append(self.calls.written("", self.calls.step()).site)
        self._unseen_work += 1

    def note_seeds(self, gradients: Any) -> None:
        """Backward is about to start from these. Under `torch.func`, ops see what a wrapper holds."""
        tensors = (torch.func.debug_unwrap(local(tensor)) for tensor in tensors_among(gradients))
        self.seeds.update(map(self.values.read, tensors))

    def note_raised(self, error: Exception, node: Node) -> None:
        if self.raiser_of(error) is None:
            node.error, self._raised[id(error)] = _message(error), node

    def note_refusal(self, error: Exception, node: Node, args: Args, kwargs: Kwargs) -> None:
        """An op or a call has raised on these arguments."""
        self.note_raised(error, node)
        with unobserved():
            for collector in self.collectors if node.error else ():
                collector.on_raise(node, args, kwargs)

    def raiser_of(self, error: BaseException) -> Node | None:
        """The node that raised an exception first. Holding exceptions would hold activations, and ids are reused."""
        node = self._raised.get(id(error))
        return node if node and node.error == _message(error) else None

    def caller(self) -> Caller:
        """The state of the code that is running now, outside any op."""
        return Caller.here(self._device)

    def autocast_dtype(self, caller: Caller) -> str | None:
        device = caller.autocast or (self._device if self.kernels.running.listed else "")
        return name_of(torch.get_autocast_dtype(device)) if device else None

    def _odd_operands(self, op: Op, tensors: list[torch.Tensor], written: list[torch.Tensor]) -> str | None:
        """Notes a read of memory that no op has filled. Gives the id of a view whose memory has been written."""
        if op.reads_contents:
            read = (tensor for tensor in tensors if not any(tensor is other for other in written))
            self._unseen_work += any(map(self.values.is_blank, read))
        return self.values.rewritten_view(tensors, written)

    def _asker_of_cast(self, source: torch.Tensor, result: torch.Tensor) -> Reason | None:
        """Who asked for a cast, where only the moment tells."""
        if (listed := self.kernels.running.listed) and listed.uncast:
            return "autocast" if listed.claims_cast(source, result.dtype) else None
        if (pending := self.calls.thread.pending) and pending.func is _Tensor.to:
            self.calls.current("to", self.calls.step())
            return "custom_fwd" if pending.by_custom_fwd else None
        return None

    def _note_autocast_cast(self, at: int, source: torch.Tensor) -> None:
        if pending := self.calls.thread.pending:
            self.arguments.note_operand(at, source, pending.args, pending.kwargs)
        self._autocast_casts[f"e{at}"] = self._entries[at][1]  # type: ignore[index]
        if source.requires_grad and source.is_leaf:
            self.cached_weights[f"e{at}"] = weakref.ref(source), self.values.version(source)

    def _find_reused_casts(self, at: int, inputs: list[Value], operands: list[torch.Tensor]) -> None:
        """An operand that autocast has not cast by now, it has taken from its cache."""
        casts = [value.producer for value in inputs if value.producer and value.producer in self._autocast_casts]
        if casts:
            node = self.log.nodes()[at]
            node.reused = tuple(cast for cast in casts if self._autocast_casts[cast] is not node.call)
            for collector in self.collectors if node.reused else ():
                collector.on_reuse(node, operands)

    def _record_unseen_writes(self, tensors: list[torch.Tensor]) -> None:
        """Each read of a tensor whose address got out has a node before it, which stays if the numbers have changed."""
        scope = self.calls.thread.scope
        if scope and scope.kind == "function":
            return  # Its boundary stands for them.
        for tensor in {id(tensor): tensor for tensor in tensors if self.values.is_exposed(tensor)}.values():
            call = self.calls.written("unseen write", self.calls.step())
            call.site = self.exposures[-1]
            node = Node("unseen write", call, [self.values.read(tensor)], kind="opaque")
            self.log.add(node)
            if self.values.is_blank(tensor):
                node.outputs.append(self.values.crossed(tensor, node.id)[0])
            else:
                node.outputs.append(self.values.measured_again(tensor, node.id))
                self._maybe_written.append(node)

    def _observe_foreign(self, op: Op, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor], caller: Caller) -> Any:
        """A `torch.library` op is a group of the ops in its kernel, if that is written in Python."""
        node = self.boundary(op.name, op.base, tensors, caller)
        if listed := self.kernels.running.listed:
            node.listed, node.policy = listed.op, listed.policy
        self.arguments.operators[node] = invocation(op.overload, args, kwargs)
        if not op.composite:
            self.sequence.claim(node)
        key = python_kernel_key(op, tensors)

        def run() -> Any:
            if key is None:
                return TransparentDispatchMode.observe(self, op, args, kwargs, tensors, caller)
            with self.looking_inside(op, caller), self.kernels.inside(None), self._with_function_mode():
                return call_kernel(op, key, args, kwargs)

        return self.through(node, run, key is not None, tensors_at(op.writes, args, kwargs))


def _is_in_flight(source: torch.Tensor, result: torch.Tensor, args: Args, kwargs: Kwargs) -> bool:
    """Whether a copy may not have landed yet: one to the host that was asked not to block."""
    may_lag = result.is_cpu and (not source.is_cpu or (source.dtype, source.shape) == (result.dtype, result.shape))
    return may_lag and bool(kwargs.get("non_blocking") or args[-1] is True)


def _differ(a: Value, b: Value) -> bool:
    measured = a.nonfinite is not None and b.nonfinite is not None
    return measured and (a.low, a.high, a.nonfinite) != (b.low, b.high, b.nonfinite)


def _mark_if_the_engines(at: int, nodes: list[Node]) -> None:
    """A cast that ends a step of backward is the engine's: it gives each gradient the dtype of its input."""
    cast = nodes[at]
    while (at := at + 1) < len(nodes) and nodes[at].call is cast.call:
        if not cast.outputs or cast.outputs[0] in nodes[at].inputs:
            return
    cast.reason = cast.reason or "autograd"


def _place_store(store: Node, nodes: list[Node]) -> None:
    """Storing a gradient has no forward op, so it goes with the op that made the gradient."""
    call = store.call
    if call.site is None and (maker := store.inputs[-1].producer):
        source = nodes[position_of(maker)].call
        call.scope, call.site, call.user_site = source.scope, source.site, source.user_site
        if source.scope and source.scope.kind == "function":
            call.scope = source.scope.parent


def _message(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"

"""The dispatch mode that turns each op into a Node."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ...errors import TorchTooDifferent, resting_on_torch
from ...model.dtypes import name_of
from ...model.graph import GRADIENT_STORE, Node, Scope, Site, Value, position, position_of
from ..autocast.cast_lists import LOWER
from ..compat import C, has_python_kernel, is_dense, key_set, unobserved
from ..dispatch import FaithfulMode
from ..keys import Caller
from ..ops import Args, Kwargs, Op, tensors_among, tensors_at
from ..ranks import local
from ..run import Run
from ..structures import named_tensors
from .calls import Calls, Pending
from .sequence import Sequence
from .values import Values
from .witness import Listener, Witness

MOST_OPS = 500_000  # A training step of a 70B Llama has 21,000.

_NONE: list[torch.Tensor] = []


class Recorder(FaithfulMode):
    """`unrecorded` counts ops past the limit. `turned_off` says which features this torch lacks a part for."""

    def __init__(self, run: Run, with_function_mode: Callable[[], Any]) -> None:
        super().__init__(run.program.settings, run.kernels, run.undo)
        self.nodes: list[Node] = []
        self.values = Values()
        self.sequence = Sequence(self.nodes)
        self.calls = Calls(self.sequence, run.program.site)
        self._raised: dict[int, Node] = {}
        self.gradients: list[tuple[weakref.ref[torch.Tensor], Value]] = []
        self.seeds: set[Value] = set()
        self.exposures: list[Site | None] = []
        self.witnesses: list[Witness] = []
        self._listeners: dict[Op, list[Listener]] = {}
        self._device = run.program.settings.device
        self._with_function_mode = with_function_mode
        self._unseen_work = self.unrecorded = 0
        self.turned_off: dict[str, None] = {}
        self._step_casts: list[Node] = []
        self.undo.is_fresh, self.undo.follows_ops = self.values.is_fresh, False

    def observe(self, op: Op, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor], caller: Caller) -> Any:
        if len(self.nodes) >= MOST_OPS:
            self.unrecorded, self.undo.follows_ops = self.unrecorded + 1, True
            return super().observe(op, args, kwargs, tensors, caller)
        if op.foreign:
            return self._observe_foreign(op, args, kwargs, tensors, caller)
        if self.exposures:
            self._record_unseen_writes(tensors)
        values, written = self.values, tensors_at(op.writes, args, kwargs) if op.writes else _NONE
        node = self._begin(op, values.read_all(tensors), caller)
        if written or values.has_blanks_or_rewritten_views:
            self._note_odd_operands(op, node, tensors, written)
        try:
            result = FaithfulMode.observe(self, op, args, kwargs, tensors, caller)
        except Exception as error:
            self.note_refusal(error, node, args, kwargs)
            raise
        if caller.is_plain and type(result) is torch.Tensor and not written:
            node.outputs = [values.made_plainly(op, node, result)]
        else:
            for tensor in tensors_among([result]) or written:
                node.outputs.append(values.made(op, node, tensor, any(tensor is other for other in written)))
        if op.base == "_to_copy":
            self._attribute_cast(node, tensors[0], result)
        elif node.policy == LOWER:
            self._find_reused_casts(node, tensors)
        for value in node.outputs:
            if value.nonfinite and op.kind != "view":
                for witness in self.witnesses:
                    witness.on_nonfinite(node, op, args, kwargs, result)
                break
        self._end(op, node, args, kwargs, result)
        return result

    def rearrange(self, op: Op, args: Args) -> Any:
        source, caller = self.values.undisturbed(args[0]), self.callers.plain()
        if source is None or len(self.nodes) >= MOST_OPS:
            return self.route(op, args, {}, caller)
        node = self._begin(op, [source.value], caller)
        try:
            result = op.run(*args)
        except Exception as error:
            self.note_refusal(error, node, args, {})
            raise
        node.outputs = [self.values.viewed(source, node, result)]
        if node.policy == LOWER:
            self._find_reused_casts(node, [args[0]])
        self._end(op, node, args, {}, result)
        return result

    @contextmanager
    def optional(self, feature: str) -> Iterator[None]:
        """Around work that the stage can do without."""
        try:
            with resting_on_torch(feature):
                yield
        except TorchTooDifferent as refusal:
            self.turned_off[str(refusal)] = None

    def forget_witnesses(self) -> None:
        self.witnesses.clear()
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
        if len(self.nodes) >= MOST_OPS:
            return run()
        first, unseen_before = len(self.nodes), self._unseen_work
        try:
            with self.calls.inside(node.call.scope):
                result = run()
        except Exception as error:
            self.note_raised(error, node)
            raise
        self.append(node)
        visible = visible and self._unseen_work == unseen_before
        with unobserved():
            results = [local(tensor) for _, tensor in named_tensors(result)] or written
            makers = [self.values.maker(tensor) for tensor in results]
            node.after = tuple(maker for maker in makers if maker and position_of(maker) >= first)
            for tensor in results:
                value, explained = self.values.crossed(tensor, node)
                node.outputs.append(value)
                visible = visible and explained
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

    def mark_engine_casts(self) -> None:
        """A cast that ends a step of backward is the engine's: it gives each gradient the dtype of its input."""
        for cast in self._step_casts:
            at, is_read = position(cast) + 1, False
            while not is_read and at < len(self.nodes) and self.nodes[at].call is cast.call:
                at, is_read = at + 1, cast.outputs[0] in self.nodes[at].inputs
            if not is_read:
                cast.reason = "autograd"
        self._step_casts.clear()

    def note_raised(self, error: Exception, node: Node) -> None:
        if self.raiser_of(error) is None:
            node.error, self._raised[id(error)] = _message(error), node

    def note_refusal(self, error: Exception, node: Node, args: Args, kwargs: Kwargs) -> None:
        """An op or a call has raised on these arguments."""
        self.note_raised(error, node)
        with unobserved():
            for witness in self.witnesses if node.error else ():
                witness.on_raise(node, args, kwargs)

    def raiser_of(self, error: BaseException) -> Node | None:
        """The node that raised an exception first. Holding exceptions would hold activations, and ids are reused."""
        node = self._raised.get(id(error))
        return node if node and node.error == _message(error) else None

    def append(self, node: Node) -> None:
        node.id = f"e{len(self.nodes)}"
        self.nodes.append(node)

    def caller(self) -> Caller:
        """The state of the code that is running now, outside any op."""
        return Caller.here(self._device)

    def autocast_dtype(self, caller: Caller) -> str | None:
        device = caller.autocast or (self._device if self.kernels.running.listed else "")
        return name_of(torch.get_autocast_dtype(device)) if device else None

    def _begin(self, op: Op, inputs: list[Value], caller: Caller) -> Node:
        pending, listed = self.calls.thread.pending, self.kernels.running.listed
        step = self.calls.step()
        call = (pending and pending.call) or self.calls.current(op.base, step)
        node = Node(op.name, call, inputs, [], "", "", op.kind)
        self.append(node)
        node.promotes = op.promotes
        self.sequence.claim(node)
        if listed:
            node.listed, node.policy = listed.op, listed.policy
        if listed or caller.autocast:
            node.autocast = self.autocast_dtype(caller)
        if step and step.forward and not step.done:
            node.forward_id = step.forward.id
        if pending:
            if pending.last is None:
                for witness in self.witnesses:
                    witness.on_call(node, pending)
            pending.last = node
        return node

    def _end(self, op: Op, node: Node, args: Args, kwargs: Kwargs, result: Any) -> None:
        if (listeners := self._listeners.get(op)) is None:
            listeners = self._listeners[op] = list(filter(None, (w.listener(op) for w in self.witnesses)))
        for listener in listeners:
            listener(node, args, kwargs, result)
        if node.call.name == GRADIENT_STORE:
            self._place_accumulation(node)

    def _note_odd_operands(self, op: Op, node: Node, tensors: list[torch.Tensor], written: list[torch.Tensor]) -> None:
        if node.call.phase != "backward" and (view := self.values.rewritten_view(tensors, written)):
            self.sequence.view_used_by[node] = view
        if op.reads_contents:
            read = (tensor for tensor in tensors if not any(tensor is other for other in written))
            self._unseen_work += any(map(self.values.is_blank, read))

    def _attribute_cast(self, node: Node, source: torch.Tensor, result: torch.Tensor) -> None:
        """Say who asked for a cast, where only the moment tells."""
        pending, listed = self.calls.thread.pending, self.kernels.running.listed
        if result.dtype is torch.float16 and source.dtype is not torch.float16:
            self.values.ranges.count_flushed(source, result, node.outputs[0])
        if listed and listed.uncast:
            if listed.claims_cast(source, result.dtype):
                node.reason = "autocast"
        elif pending and pending.by_custom_fwd:
            node.reason = "custom_fwd"
        if node.reason is None and (step := self.calls.step()) and node.call is step.call:
            self._step_casts.append(node)

    def _find_reused_casts(self, node: Node, operands: list[torch.Tensor]) -> None:
        """An operand that autocast has not cast by now, it has taken from its cache."""
        if not ((listed := self.kernels.running.listed) and listed.uncast):
            return
        for value in node.inputs:
            cast = self.nodes[position_of(value.producer)] if value.producer else None
            if cast and cast.reason == "autocast" and cast.call is not node.call:
                node.reused += (cast.id,)
        for witness in self.witnesses if node.reused else ():
            witness.on_reuse(node, operands)

    def _place_accumulation(self, node: Node) -> None:
        """Storing a gradient has no forward op, so it goes with the op that made the gradient."""
        if not ((step := self.calls.step()) and step.leaf is not None and node.inputs):
            return
        self.gradients += [(weakref.ref(step.leaf), value) for value in node.outputs]
        if node.call.site is None and (maker := node.inputs[-1].producer):
            source = self.nodes[position_of(maker)].call
            node.call.scope, node.call.site, node.call.user_site = source.scope, source.site, source.user_site
            if source.scope and source.scope.kind == "function":
                node.call.scope = source.scope.parent

    def _record_unseen_writes(self, tensors: list[torch.Tensor]) -> None:
        scope = self.calls.thread.scope
        if scope and scope.kind == "function":
            return  # Its boundary stands for them.
        for tensor in tensors:
            if self.values.written_unseen(tensor):
                call = self.calls.written("unseen write", self.calls.step())
                call.site = self.exposures[-1]
                node = Node("unseen write", call, [self.values.read(tensor)], kind="opaque")
                self.append(node)
                node.outputs.append(self.values.crossed(tensor, node)[0])

    def _observe_foreign(self, op: Op, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor], caller: Caller) -> Any:
        """A `torch.library` op is a group of the ops in its kernel, if that is written in Python."""
        node = self.boundary(op.name, op.base, tensors, caller)
        if listed := self.kernels.running.listed:
            node.listed, node.policy = listed.op, listed.policy
        for witness in self.witnesses:
            witness.on_operator(node, op, args, kwargs)
        if not op.composite:
            self.sequence.claim(node)
        key = _python_kernel_key(op, tensors)

        def run() -> Any:
            if key is None:
                return FaithfulMode.observe(self, op, args, kwargs, tensors, caller)
            with self.looking_inside(op, caller), self.kernels.inside(None), self._with_function_mode():
                kernel: Any = torch.library.get_kernel(op.overload, key)
                return kernel.call_boxed(key_set(key), *args, **kwargs)

        return self.through(node, run, key is not None, tensors_at(op.writes, args, kwargs))


def _message(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _python_kernel_key(op: Op, tensors: list[torch.Tensor]) -> str | None:
    if not all(is_dense(tensor) for tensor in tensors):
        return None
    backend = C._dispatch_key_for_device(next((t.device.type for t in tensors if not t.is_cpu), "cpu"))
    keys = (backend, "CompositeExplicitAutograd", "CompositeImplicitAutograd")
    return backend if any(has_python_kernel(op.qualified, key) for key in keys) else None

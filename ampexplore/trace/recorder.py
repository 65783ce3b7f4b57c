"""The dispatch mode that turns each op into a Node."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..model.dtypes import name_of
from ..model.graph import Node, Scope, Site, Value
from .calls import Calls, Pending, Step
from .cast_lists import LOWER
from .compat import C, has_python_kernel, is_dense, key_set, unobserved
from .dispatch import FaithfulMode
from .ops import Args, Kwargs, Op, tensors_among, tensors_at
from .program import Run
from .sequence import Sequence
from .structures import named_tensors
from .values import Values
from .witness import Listener, Witness


class Recorder(FaithfulMode):
    """`raised` maps the id of an exception to the node that raised it first."""

    def __init__(self, run: Run, with_function_mode: Callable[[], Any]) -> None:
        super().__init__(run.program.settings, run.kernels, run.undo)
        self.nodes: list[Node] = []
        self.values = Values()
        self.sequence = Sequence(self.nodes)
        self.calls = Calls(self.sequence, run.program.site)
        self.raised: dict[int, Node] = {}
        self.gradients: list[tuple[weakref.ref[torch.Tensor], Value]] = []
        self.exposures: list[Site | None] = []
        self.witnesses: list[Witness] = []
        self._listeners: dict[str, list[Listener]] = {}
        self._device = run.program.settings.device
        self._with_function_mode = with_function_mode
        self._unseen_work = 0

    def observe(self, op: Op, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor], off: Any) -> Any:
        if op.foreign:
            return self._observe_foreign(op, args, kwargs, tensors, off)
        written = tensors_at(op.writes, args, kwargs) if op.writes else []
        node = self._begin(op, tensors, written, off)
        try:
            result = super().observe(op, args, kwargs, tensors, off)
        except Exception as error:
            self.note_raised(error, node)
            self.append(node)
            raise
        self.append(node)
        for tensor in tensors_among([result]) or written:
            is_written = any(tensor is other for other in written)
            node.outputs.append(self.values.made(op, node, tensor, is_written))
        self._attribute(op, node, tensors)
        if (listeners := self._listeners.get(op.name)) is None:
            listeners = self._listeners[op.name] = list(filter(None, (w.listener(op) for w in self.witnesses)))
        for listener in listeners:
            listener(node, args, kwargs, result)
        return result

    def forget_witnesses(self) -> None:
        self.witnesses.clear()
        self._listeners.clear()

    def open_composite(self, op: Op, args: Args, kwargs: Kwargs, off: Any) -> Any:
        if op.foreign:
            return self._observe_foreign(op, args, kwargs, tensors_among(args, kwargs.values()), off)
        thread = self.calls.thread
        with self.calls.inside(thread.scope, thread.pending or Pending(op.overload, args, kwargs)):
            return super().open_composite(op, args, kwargs, off)

    def higher_order(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        off = C._dispatch_tls_local_exclude_set()
        with unobserved():
            node = self.boundary(f"higher_order.{func.name()}", func.name(), (args, kwargs), off)
        self.sequence.claim(node)
        return self.through(node, lambda: func(*args, **kwargs), visible=False)

    def boundary(self, op: str, name: str, operands: Any, off: Any) -> Node:
        """The node of a custom Function or op, with a scope for the ops inside it."""
        step = self.calls.step()
        call = self.calls.written(name, step)
        call.scope = Scope("function", name, call.scope)
        inputs = [self.values.read(tensor) for _, tensor in named_tensors(operands)]
        node = Node(op, call, inputs, kind="group", autocast=self.autocast_dtype(off))
        if step and step.forward:
            node.forward_id = step.forward.id
        return node

    def through(self, node: Node, run: Callable[[], Any], visible: bool, written: Any = ()) -> Any:
        """Run what lies within a boundary, then record the boundary itself."""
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
            results = [tensor for _, tensor in named_tensors(result)] or written
            makers = [self.values.maker(tensor) for tensor in results]
            node.after = tuple(maker for maker in makers if maker and int(maker[1:]) >= first)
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

    def step_done(self, step: Step, gradients: Any) -> None:
        """A cast that ends a step is the engine's: it gives each gradient the dtype of its input."""
        if step.casts:
            makers = {self.values.maker(tensor) for tensor in gradients if tensor is not None}
            for cast in step.casts:
                if cast.id in makers:
                    cast.reason = "autograd"

    def note_raised(self, error: Exception, node: Node) -> None:
        message = f"{type(error).__name__}: {error}"
        earlier = self.raised.get(id(error))
        if earlier is None or earlier.error != message:  # An id can be reused.
            node.error, self.raised[id(error)] = message, node

    def append(self, node: Node) -> None:
        node.id = f"e{len(self.nodes)}"
        self.nodes.append(node)

    def autocast_dtype(self, off: Any) -> str | None:
        is_on = self.autocast_is_on(off) or self.kernels.current
        return name_of(torch.get_autocast_dtype(self._device)) if is_on else None

    def _begin(self, op: Op, tensors: list[torch.Tensor], written: list[torch.Tensor], off: Any) -> Node:
        step = self.calls.step()
        if self.exposures:
            self._record_unseen_writes(tensors, step)
        call = self.calls.current(op.base, step)
        inputs = [self.values.read(tensor) for tensor in tensors]
        node = Node(op.name, call, inputs, kind=op.kind, autocast=self.autocast_dtype(off), promotes=op.promotes)
        self.sequence.claim(node)
        if step and step.forward and not step.done:
            node.forward_id = step.forward.id
        if call.phase != "backward" and (view := self.values.rewritten_view(tensors, written)):
            self.sequence.view_used_by[node] = view
        if op.kind != "view" and not op.allocates and not op.base.endswith("_like"):
            read = (tensor for tensor in tensors if not any(tensor is other for other in written))
            self._unseen_work += any(map(self.values.is_blank, read))
        if pending := self.calls.thread.pending:
            pending.last = node
        if listed := self.kernels.current:
            node.listed, node.policy = listed.op, listed.policy
        return node

    def _attribute(self, op: Op, node: Node, tensors: list[torch.Tensor]) -> None:
        """Say who asked for a cast, where only the moment tells."""
        listed, pending, step = self.kernels.current, self.calls.thread.pending, self.calls.step()
        is_cast = op.base == "_to_copy"
        if listed and listed.uncast:
            if is_cast and listed.claims_cast(tensors[0], getattr(torch, node.outputs[0].dtype)):
                node.reason = "autocast"
            elif not is_cast and listed.policy == LOWER:
                self._find_reused_casts(node)
        elif is_cast and pending and pending.by_custom_fwd:
            node.reason = "custom_fwd"
        if step and node.call is step.call:
            if is_cast and node.reason is None:
                step.casts.append(node)
            if step.leaf is not None and node.inputs:
                self._place_accumulation(node, step.leaf)

    def _find_reused_casts(self, node: Node) -> None:
        """An operand that autocast has not cast by now, it has taken from its cache."""
        for value in node.inputs:
            cast = self.nodes[int(value.producer[1:])] if value.producer else None
            if cast and cast.reason == "autocast" and cast.call is not node.call:
                node.reused += (cast.id,)

    def _place_accumulation(self, node: Node, leaf: torch.Tensor) -> None:
        """Storing a gradient has no forward op, so it goes with the op that made the gradient."""
        self.gradients += [(weakref.ref(leaf), value) for value in node.outputs]
        if node.call.site is None and (maker := node.inputs[-1].producer):
            source = self.nodes[int(maker[1:])].call
            node.call.scope, node.call.site, node.call.user_site = source.scope, source.site, source.user_site
            if source.scope and source.scope.kind == "function":
                node.call.scope = source.scope.parent

    def _record_unseen_writes(self, tensors: list[torch.Tensor], step: Step | None) -> None:
        scope = self.calls.thread.scope
        if scope and scope.kind == "function":
            return  # Its boundary stands for them.
        for tensor in tensors:
            if self.values.written_unseen(tensor):
                call = self.calls.written("unseen write", step)
                call.site = self.exposures[-1]
                node = Node("unseen write", call, [self.values.read(tensor)], kind="opaque")
                self.append(node)
                node.outputs.append(self.values.crossed(tensor, node)[0])

    def _observe_foreign(self, op: Op, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor], off: Any) -> Any:
        """A `torch.library` op is a group of the ops in its kernel, if that is written in Python."""
        node = self.boundary(op.name, op.base, tensors, off)
        if listed := self.kernels.current:
            node.listed, node.policy = listed.op, listed.policy
        if not op.composite:
            self.sequence.claim(node)
        key = _python_kernel_key(op, tensors)

        def run() -> Any:
            if key is None:
                return FaithfulMode.observe(self, op, args, kwargs, tensors, off)
            with self.looking_inside(op, off), self.kernels.inside(None), self._with_function_mode():
                kernel: Any = torch.library.get_kernel(op.overload, key)
                return kernel.call_boxed(key_set(key), *args, **kwargs)

        return self.through(node, run, key is not None, tensors_at(op.writes, args, kwargs))


def _python_kernel_key(op: Op, tensors: list[torch.Tensor]) -> str | None:
    if not all(is_dense(tensor) for tensor in tensors):
        return None
    backend = C._dispatch_key_for_device(next((t.device.type for t in tensors if not t.is_cpu), "cpu"))
    keys = (backend, "CompositeExplicitAutograd", "CompositeImplicitAutograd")
    return backend if any(has_python_kernel(op.qualified, key) for key in keys) else None

"""Runs the user's code under torch.compile, with a backend that keeps dynamo's and AOTAutograd's graphs."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts

from ...model.dtypes import name_of
from ...model.graph import GraphBreak
from ...runtime import overrides
from ...runtime.autocast.kernels import AutocastOp
from ...runtime.internals import dynamo_tables, frames, inductor
from ...runtime.internals.autograd import in_backward
from ...runtime.internals.backends import (
    DYNAMOS_CONTROL_FLOW,
    aot_autograd,
    end_of,
    get_current_node,
    keep_lines_of_exec,
    make_boxed_func,
)
from ...runtime.internals.compat import HAS_ISOLATE_RECOMPILES
from ...runtime.internals.compiled_autograd import is_in_compiled_backward
from ...runtime.internals.compiler import is_compiled_module
from ...runtime.internals.dynamo_isolation import compiling_apart
from ...runtime.internals.hook_points import COMPILED_FRAME, MODULE_FRAME, hook, patched
from ...runtime.internals.keys import Caller
from ...runtime.internals.ops import Args, Kwargs, Op, OpOverload, describe, tensors_among
from ...runtime.program.dispatch import TransparentDispatchMode
from ...runtime.program.program import Program
from ...runtime.program.run import Outcome, Run
from . import fx_nodes, provenance
from .compilation import MARK, AutocastMark, Compilation, CompiledGraph
from .failures import break_reason, failure_of, traced_site


def compile_and_run(
    program: Program,
    mode: str,
    progress: Callable[[str], None],
    before_undo: Callable[[Outcome], None] = lambda _: None,
    with_inductor: bool = False,
) -> Compilation:
    """`before_undo` is called while the gradients of the compiled run are still in place."""
    with compiling(program, progress, with_inductor) as backend:
        try:
            compiled = backend.compiled(program.fn)
        except Exception as refusal:
            return Compilation(failure=failure_of(refusal, "forward"))
        with backend.in_charge():
            progress("tracing with dynamo")
            outcome = backend.run.step(compiled, mode, backend)
        before_undo(outcome)
        backend.note(outcome)
    return backend.result


@contextmanager
def compiling(program: Program, progress: Callable[[str], None], with_inductor: bool = False) -> Iterator[Backend]:
    """A backend for one run of the program, which leaves no trace."""
    dynamo_tables.fill_before_patching()
    with (
        compiling_apart(),
        overrides.applied(program.compile_options.rules_to_apply()),
        program.isolated() as isolation,
    ):
        run = Run(program, *isolation)
        backend = Backend(run, progress, with_inductor)
        run.kernels.watch = backend.marking
        with ExitStack() as stack:
            hook(stack, "torch._dynamo.symbolic_convert.InstructionTranslatorBase.log_graph_break")(backend.note_break)
            keep_lines_of_exec(stack)
            yield backend


class _Stepper(fx.Interpreter):
    """Runs a graph node by node, to know which one raises and which dtypes each really returns."""

    def __init__(self, module: fx.GraphModule, result: Compilation) -> None:
        super().__init__(module)
        self.extra_traceback, self._result = False, result

    def run(self, *args: Any, **options: Any) -> Any:
        try:
            return super().run(*args, **options)
        finally:
            self.env = {}

    def run_node(self, n: fx.Node) -> Any:
        try:
            result = super().run_node(n)
        except Exception as error:
            self._result.raised[id(error)] = n
            raise
        real = [tensor.dtype for tensor in tensors_among([result])]
        traced = [tensor.dtype for tensor in fx_nodes.tensors_of(n)]
        if real != traced and len(real) == len(traced):
            self._result.real_dtypes[n] = [name_of(dtype) for dtype in real]
        return result


class Backend(TransparentDispatchMode):
    """Also a dispatch mode, so that what the compiled code writes can be undone."""

    def __init__(self, run: Run, progress: Callable[[str], None], with_inductor: bool) -> None:
        super().__init__(run.program.settings, run.kernels, run.undo)
        self.run, self.result = run, Compilation()
        self._program, self._progress, self._with_inductor = run.program, progress, with_inductor
        self._table = None if with_inductor else run.program.compile_options.table()
        self._in_graph = False
        # Dynamo remembers its last backend, and through it would keep the model alive.
        method = weakref.WeakMethod(self.compile)

        def ampexplore(module: fx.GraphModule, inputs: list[Any], **_: Any) -> Any:
            return method()(module, inputs)  # type: ignore[misc]

        self._entry = ampexplore

    def compiled(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        options: dict[str, Any] = {"isolate_recompiles": True} if HAS_ISOLATE_RECOMPILES else {}
        return torch.compile(fn, backend=self._entry, dynamic=self._program.compile_options.dynamic, **options)

    def in_charge(self) -> Any:
        """Functions that the user has compiled come to this backend too."""
        return torch.compiler.set_stance("default", force_backend=self._entry)

    def note(self, outcome: Outcome) -> None:
        if outcome.exception:
            self.result.failure = failure_of(outcome.exception, outcome.phase)
            self.result.failed_node = self.result.raised.get(id(outcome.exception))

    def watching(self) -> Any:
        return self

    def in_backward(self, steps: list[Any], seeds: Any, keeps_graph: bool) -> Any:
        self._progress("running backward")
        return nullcontext()

    def observe(self, op: Op, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor], caller: Caller) -> Any:
        is_engine = in_backward() and not is_in_compiled_backward()
        if not self._in_graph and op.kind != "view" and not is_engine:
            self.result.loose_ops += _in_compiled_region()
        return super().observe(op, args, kwargs, tensors, caller)

    def compile(self, module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        self._progress(
            f"tracing graph {len(self.result.graphs) + 1} with {'inductor' if self._with_inductor else 'AOTAutograd'}"
        )
        graph = self._describe(module, inputs)

        def keep(lowered: fx.GraphModule, is_backward: bool) -> Any:
            setattr(graph, "backward" if is_backward else "forward", lowered)
            return make_boxed_func(_Stepper(lowered, self.result).run)

        try:
            with ExitStack() as stack:
                provenance.hand_lines_on(stack)
                runnable = (inductor.lower if self._with_inductor else self._lower)(module, inputs, keep)
        except DYNAMOS_CONTROL_FLOW:
            raise
        except Exception as error:
            graph.aot_failure, runnable = failure_of(error, "forward"), _Stepper(module, self.result).run
        self.result.graphs.append(graph)
        self._progress("running forward")

        def run(*args: Any) -> Any:
            graph.runs += 1
            before, self._in_graph = self._in_graph, True
            try:
                return runnable(*args)
            finally:
                self._in_graph = before

        return run

    def _lower(self, module: fx.GraphModule, inputs: list[Any], keep: Callable[[fx.GraphModule, bool], Any]) -> Any:
        lower = aot_autograd(
            fw_compiler=lambda graph, _: keep(graph, False),
            bw_compiler=lambda graph, _: keep(graph, True),
            decompositions=self._table,
            keep_inference_input_mutations=_has_checkpoint(module),
        )
        if not any(isinstance(given, list) for given in inputs):
            return lower(module, inputs)

        # AOTAutograd calls a graph that takes a list as a plain function, and would not say where its ops came from.
        def interpreted(*args: Any) -> Any:
            with fx.traceback.preserve_node_meta():
                return PropagateUnbackedSymInts(module).run(*args)

        with patched(module, "forward", interpreted):
            return lower(module, inputs)

    def _describe(self, module: fx.GraphModule, inputs: list[Any]) -> CompiledGraph:
        program, device = self._program, self._program.settings.device
        running, stack = [], []
        for frame in frames.outward(sys._getframe()):
            if frame.f_code is Run.attempt.__code__:
                break
            stack.append((frame.f_code.co_filename, frame.f_lineno))
            if frame.f_code.co_name == MODULE_FRAME and isinstance(frame.f_locals.get("self"), nn.Module):
                running.append(frame.f_locals["self"])
        flat = [item for given in inputs for item in (given if isinstance(given, list) else [given])]
        return CompiledGraph(
            module,
            inputs=[program.names.of(x) if isinstance(x, torch.Tensor) else ("", "") for x in flat],
            modules=[(id(m), type(m).__name__) for m in reversed(running) if not is_compiled_module(m)],
            stack=stack,
            site=frames.pick_sites(stack)[0] or program.site,
            autocast=name_of(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else None,
        )

    @contextmanager
    def marking(self, listed: AutocastOp) -> Iterator[None]:
        """While a graph is being traced, mark the nodes that a listed op adds to it."""
        tracing, traced = get_proxy_mode(), get_current_node()
        dtype = name_of(torch.get_autocast_dtype(self._program.settings.device))
        if tracing is None:
            if traced is not None and (listed.uncast or MARK not in traced.meta):
                traced.meta[MARK] = AutocastMark(listed.op, listed.policy, dtype, bool(listed.uncast))
            yield
            return
        end = end_of(tracing.tracer.graph)
        node, awaited = end.prev, len(listed.uncast)
        yield
        while (node := node.next) is not end:
            kind = describe(node.target).kind if isinstance(node.target, OpOverload) else "view"
            casts = kind == "cast" and awaited > 0
            awaited = 0 if kind == "op" else awaited - casts
            node.meta[MARK] = AutocastMark(listed.op, listed.policy, dtype, casts)

    def note_break(self, log: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (error := kwargs.get("exc")) is not None:
            found = GraphBreak(break_reason(str(error)), traced_site(error) or self._program.site)
            if found not in self.result.breaks:
                self.result.breaks.append(found)
        return log(*args, **kwargs)


def _has_checkpoint(module: fx.GraphModule) -> bool:
    """Backward then reads buffers that forward writes. That works only with the writes in the graph, as in inductor."""
    return any(getattr(node.target, "__name__", "") == "tag_activation_checkpoint" for node in module.graph.nodes)


def _in_compiled_region() -> bool:
    """The loss that the capture adds is outside torch.compile, as it would be for the user."""
    return any(frame.f_code.co_name == COMPILED_FRAME for frame in frames.outward(sys._getframe()))

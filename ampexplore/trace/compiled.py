"""Runs the user's code under torch.compile, with a backend that keeps dynamo's and AOTAutograd's graphs."""

from __future__ import annotations

import re
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn
from torch._dynamo import exc, symbolic_convert, trace_rules
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.output_graph import exceptions_allowed_to_be_fallback
from torch._dynamo.utils import get_current_node
from torch._functorch.aot_autograd import make_boxed_func
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from ..model.dtypes import name_of
from ..model.graph import Failure, GraphBreak, Phase, Role, Site
from . import frames, fx_nodes
from .autocast_kernels import Listed
from .compat import HAS_ISOLATE_RECOMPILES, C, patched
from .compile_isolation import compiling_apart
from .dispatch import FaithfulMode
from .ops import Args, Kwargs, Op, describe, tensors_among
from .program import Outcome, Program, Run

MARK = "ampexplore_autocast"


@dataclass(slots=True, frozen=True)
class AutocastMark:
    """Left on an FX node that was traced inside a listed op. `casts`: autocast changed a dtype here."""

    op: str
    policy: str
    dtype: str
    casts: bool


@dataclass(slots=True)
class CompiledGraph:
    """One graph of dynamo's and what AOTAutograd made of it.

    `modules` (id and class) and `site` are what was running in Python around it; `inputs` names its
    placeholders where the capture knows them.
    """

    dynamo: fx.GraphModule
    inputs: list[tuple[str, Role]]
    modules: list[tuple[int, str]]
    site: Site | None
    autocast: str | None
    forward: fx.GraphModule | None = None
    backward: fx.GraphModule | None = None
    aot_failure: Failure | None = None
    runs: int = 0


@dataclass(slots=True)
class Compilation:
    """`loose_ops` counts the forward ops that ran outside every graph."""

    graphs: list[CompiledGraph] = field(default_factory=list)
    breaks: list[GraphBreak] = field(default_factory=list)
    failure: Failure | None = None
    raised: dict[int, fx.Node] = field(default_factory=dict)  # By the id of the exception.
    failed_node: fx.Node | None = None
    real_dtypes: dict[fx.Node, list[str]] = field(default_factory=dict)  # Where tracing had others.
    loose_ops: int = 0


def compile_and_run(
    program: Program,
    mode: str,
    progress: Callable[[str], None],
    before_undo: Callable[[Outcome], None] = lambda _: None,
) -> Compilation:
    """`before_undo` is called while the gradients of the compiled run are still in place."""
    # Dynamo lists torch's functions once per process, and must not list our stand-ins.
    trace_rules.get_torch_obj_rule_map()
    with compiling_apart(), program.isolated() as run:
        backend = _Backend(run, progress)
        run.kernels.watch = backend.marking
        options: dict[str, Any] = {"isolate_recompiles": True} if HAS_ISOLATE_RECOMPILES else {}
        # Dynamo remembers its last backend, and through it would keep the model alive.
        method = weakref.WeakMethod(backend.compile)

        def ampexplore(module: fx.GraphModule, inputs: list[Any], **_: Any) -> Any:
            return method()(module, inputs)  # type: ignore[misc]

        try:
            compiled = torch.compile(program.fn, backend=ampexplore, dynamic=False, **options)
        except Exception as refusal:
            return Compilation(failure=_failure(refusal, "forward"))
        # Functions that the user has compiled come to this backend too.
        with backend.noting_breaks(), torch.compiler.set_stance("default", force_backend=ampexplore):
            progress("tracing with dynamo")
            outcome = run.step(compiled, mode, backend)
        before_undo(outcome)
        if outcome.exception:
            backend.result.failure = _failure(outcome.exception, outcome.phase)
            backend.result.failed_node = backend.result.raised.get(id(outcome.exception))
    return backend.result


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


class _Backend(FaithfulMode):
    """Also a dispatch mode, so that what the compiled code writes can be undone."""

    def __init__(self, run: Run, progress: Callable[[str], None]) -> None:
        super().__init__(run.program.settings, run.kernels, run.undo)
        self.result = Compilation()
        self._program, self._progress = run.program, progress
        self._in_graph = False

    def watching(self) -> Any:
        return self

    def in_backward(self, steps: list[Any], keeps_graph: bool) -> Any:
        self._progress("running backward")
        return nullcontext()

    def observe(self, op: Op, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor], off: Any) -> Any:
        if not self._in_graph and op.kind != "view" and C._current_graph_task_id() == -1:
            self.result.loose_ops += _in_compiled_region()
        return super().observe(op, args, kwargs, tensors, off)

    def compile(self, module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        self._progress(f"tracing graph {len(self.result.graphs) + 1} with AOTAutograd")
        graph = self._describe(module, inputs)

        def keep_as(part: str) -> Callable[..., Any]:
            def keep(aot_module: fx.GraphModule, _: Any) -> Any:
                setattr(graph, part, aot_module)
                return make_boxed_func(_Stepper(aot_module, self.result).run)

            return keep

        try:
            runnable = aot_autograd(fw_compiler=keep_as("forward"), bw_compiler=keep_as("backward"))(module, inputs)
        except (exc.RestartAnalysis, *exceptions_allowed_to_be_fallback):
            raise  # Dynamo's own control flow.
        except Exception as error:
            graph.aot_failure, runnable = _failure(error, "forward"), _Stepper(module, self.result).run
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

    def _describe(self, module: fx.GraphModule, inputs: list[Any]) -> CompiledGraph:
        program, device = self._program, self._program.settings.device
        running, stack = [], []
        for frame in frames.outward(sys._getframe()):
            if frame.f_code is Run.attempt.__code__:
                break
            stack.append((frame.f_code.co_filename, frame.f_lineno))
            if frame.f_code.co_name == "_call_impl" and isinstance(frame.f_locals.get("self"), nn.Module):
                running.append(frame.f_locals["self"])
        wrapper = torch._dynamo.OptimizedModule
        return CompiledGraph(
            module,
            inputs=[program.names.of(x) if isinstance(x, torch.Tensor) else ("", "") for x in inputs],
            modules=[(id(m), type(m).__name__) for m in reversed(running) if not isinstance(m, wrapper)],
            site=frames.pick_sites(stack)[0] or program.site,
            autocast=name_of(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else None,
        )

    @contextmanager
    def marking(self, listed: Listed) -> Iterator[None]:
        """While a graph is being traced, mark the nodes that a listed op adds to it."""
        tracing, traced = get_proxy_mode(), get_current_node()
        dtype = name_of(torch.get_autocast_dtype(self._program.settings.device))
        if tracing is None:
            if traced is not None and (listed.uncast or MARK not in traced.meta):
                traced.meta[MARK] = AutocastMark(listed.op, listed.policy, dtype, bool(listed.uncast))
            yield
            return
        end = tracing.tracer.graph._root
        node, awaited = end.prev, len(listed.uncast)
        yield
        while (node := node.next) is not end:
            kind = describe(node.target).kind if isinstance(node.target, torch._ops.OpOverload) else "view"
            casts = kind == "cast" and awaited > 0
            awaited = 0 if kind == "op" else awaited - casts
            node.meta[MARK] = AutocastMark(listed.op, listed.policy, dtype, casts)

    def noting_breaks(self) -> Any:
        translator = symbolic_convert.InstructionTranslatorBase
        log = translator.log_graph_break

        def log_graph_break(*args: Any, **kwargs: Any) -> Any:
            if (error := kwargs.get("exc")) is not None:
                found = GraphBreak(_break_reason(str(error)), _traced_site(error) or self._program.site)
                if found not in self.result.breaks:
                    self.result.breaks.append(found)
            return log(*args, **kwargs)

        return patched(translator, "log_graph_break", log_graph_break)


def _in_compiled_region() -> bool:
    """The loss that the capture adds is outside torch.compile, as it would be for the user."""
    return any(frame.f_code.co_name == "compile_wrapper" for frame in frames.outward(sys._getframe()))


def _traced_site(error: BaseException) -> Site | None:
    stack = getattr(error, "real_stack", None) or ()
    return frames.pick_sites((frame.filename, frame.lineno) for frame in reversed(stack))[0]


def _break_reason(message: str) -> str:
    """Dynamo's heading and explanation, without its hints and links."""
    heading, _, rest = message.strip().partition("\n")
    explanation = re.search(r"Explanation: (.*)", rest)
    return f"{heading.rstrip('.')}: {explanation.group(1).strip()}" if explanation else heading


def _failure(error: Exception, phase: Phase) -> Failure:
    message = re.split(r"\n\s*(?:from user code:|While executing|Hint:)", str(error))[0]
    if found := re.search(r"Dynamo failed to run FX node with fake tensors: .*?: got (.*)", message, re.DOTALL):
        message = f"Dynamo could not trace a call: {found.group(1)}"
    traced = re.findall(r'File "(.*)", line (\d+)', str(error).partition("Original traceback:")[2])
    site = _traced_site(error) or frames.pick_sites((file, int(line)) for file, line in reversed(traced))[0]
    return Failure(type(error).__name__, message.strip(), phase, site or frames.raised_at(error))

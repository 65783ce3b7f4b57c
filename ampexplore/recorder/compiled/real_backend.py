"""Lets the user's own backend compile their code, or only a part of dynamo's graphs while the rest runs eagerly."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import fx, nn

from ...model.accuracy import CallSite
from ...runtime import overrides
from ...runtime.internals import dynamo_tables
from ...runtime.internals.backends import keep_lines_of_exec
from ...runtime.internals.dynamo_isolation import compiling_apart
from ...runtime.internals.hook_points import hook, patched
from ...runtime.internals.inductor import inductor_apart
from ...runtime.internals.modes import dispatch_modes
from ...runtime.internals.ops import tensors_among
from ...runtime.internals.storage import address_of
from ...runtime.internals.tensors import version_of
from ...runtime.program.dispatch import TransparentDispatchMode
from ...runtime.program.program import Program
from ...runtime.program.undo import Undo
from . import fx_nodes


class RealBackend:
    """For one run. The calls of all graphs are numbered in order, and the backend gets those in `part`.

    - `calls`: the site of each. `starts`: the number of each graph's first call.
    - `around`: gives the module in which a graph is being compiled.
    """

    def __init__(self, program: Program, part: range | None, around: Callable[[], CallSite]) -> None:
        self.calls: list[CallSite] = []
        self.starts: list[int] = []
        self.compilations = 0
        self.uses_inductor = False
        self._program, self._part, self._around = program, part, around
        self._paths = program.names.paths_by_id()

    @contextmanager
    def installed(self, **inductor_settings: Any) -> Iterator[Program]:
        """Gives the program to run meanwhile."""
        program = self._program
        compiled = program.fn if program.compile_options.users is None else program.compile_options.users

        def fn(*args: Any, **kwargs: Any) -> Any:
            with torch.compiler.set_stance("default"):
                return compiled(*args, **kwargs)

        dynamo_tables.fill_before_patching()
        with compiling_apart(), inductor_apart(inductor_settings), ExitStack() as stack:
            stack.enter_context(overrides.applied(program.compile_options.rules_to_apply()))
            keep_lines_of_exec(stack)
            hook(stack, "torch._dynamo.output_graph.OutputGraph.call_user_compiler")(self._compile)
            hook(stack, "torch._inductor.output_code.CompiledFxGraph.__call__")(_run_generated)
            yield replace(program, fn=fn)

    def _compile(self, stock: Any, output: Any, module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        calls, start = [node for node in module.graph.nodes if _is_call(node)], len(self.calls)
        around = self._around()
        sites = [self._site(node, around) for node in calls]
        examples = map(fx_nodes.example, module.graph.find_nodes(op="placeholder"))
        is_written = [isinstance(example, torch.Tensor) and version_of(example) > 0 for example in examples]
        wanted = len(calls) if self._part is None else self._part.stop - start
        if self._part is not None and (start < self._part.start or wanted <= 0):
            run = module.forward
        else:
            rest = _cut(module, calls[wanted]) if wanted < len(calls) else None
            first = stock(output, module, inputs)
            self.uses_inductor |= "inductor" in getattr(output.compiler_fn, "__name__", "")
            run = (lambda *args: rest(*args, *first(*args))) if rest else first
            self.compilations += 1
        self.starts.append(start)
        self.calls += sites

        def undoable(*args: Any) -> Any:
            """A generated kernel writes to memory with no op to warn us."""
            journals = _journals()
            for arg, written in zip(args, is_written, strict=False):
                may_change = isinstance(arg, torch.Tensor) and (written or not isinstance(arg, nn.Parameter))
                for undo in journals if may_change and arg.grad_fn is None else ():
                    undo.keep_exposed(arg)
            return run(*args)

        return undoable

    def _site(self, node: fx.Node, around: CallSite) -> CallSite:
        keys = (key.partition("@")[0] for key in reversed(node.meta.get("nn_module_stack") or {}))
        paths = (self._paths.get(int(key)) for key in keys if key.isdigit())
        module = next((path for path in paths if path is not None), around.module)
        return CallSite(module, fx_nodes.written_name(node), *(fx_nodes.sites(node)[0] or around[2:]))


def _journals() -> list[Undo]:
    return [mode.undo for mode in dispatch_modes() if isinstance(mode, TransparentDispatchMode)]


def _run_generated(stock: Any, graph: Any, inputs: list[Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run inductor's code, and tell the journal which memory is that code's own.

    It allocates with no op, and then fills the memory by ops such as `mm.out`. The journal would take that memory for
    the user's, and put its uninitialised contents back into the results.
    """
    given = {address_of(tensor) for tensor in tensors_among(inputs)}
    journals = _journals()
    with ExitStack() as stack:
        for undo in journals:
            stack.enter_context(patched(undo, "is_fresh", lambda tensor: address_of(tensor) not in given))
        results = stock(graph, inputs, *args, **kwargs)
    for undo in journals:
        for tensor in tensors_among([results]):
            if address_of(tensor) not in given:
                undo.note_new(tensor)
    return results


def _is_call(node: fx.Node) -> bool:
    has_tensors = fx_nodes.tensors_of(node) or (
        fx_nodes.example(node) is None and any(map(fx_nodes.tensors_of, node.all_input_nodes))
    )
    return node.op.startswith("call_") and bool(has_tensors) and not fx_nodes.is_unpacking(node)


def _cut(module: fx.GraphModule, first_left: fx.Node) -> Callable[..., Any]:
    """End a graph before a node. Gives the rest, which takes the graph's inputs and then its new outputs."""
    graph, nodes = module.graph, list(module.graph.nodes)
    end = nodes.index(first_left)
    # Both parts keep what takes no tensor, such as entering and leaving autocast, so that regions may span the cut.
    shared: set[fx.Node] = set()
    for node in nodes:
        is_setting = node.op == "call_function" and fx_nodes.example(node) is None
        if node.op == "get_attr" or (is_setting and shared.issuperset(node.all_input_nodes)):
            shared.add(node)
    inputs = graph.find_nodes(op="placeholder")
    left = [node for node in nodes[end:] if node not in shared and node.op != "placeholder"]
    gone = set(left)
    handed = [n for n in nodes[:end] if n.op != "placeholder" and n not in shared and not gone.isdisjoint(n.users)]
    rest = fx.Graph()
    copies = {node: rest.placeholder(node.name) for node in (*inputs, *handed)}
    for node in nodes:
        if node in shared or node in gone:
            copies[node] = rest.node_copy(node, copies.__getitem__)
    runnable = fx.GraphModule(module, rest)
    left[-1].args = (tuple(handed),)
    for node in reversed(nodes[:-1]):
        if node in gone or (node.op == "get_attr" and not node.users):
            graph.erase_node(node)
    module.recompile()
    return runnable.forward

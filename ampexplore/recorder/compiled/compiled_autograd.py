"""Runs forward eagerly and backward under compiled autograd, and notes which autograd node each line is."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import fx

from ...model.graph import Failure
from ...runtime.internals.compiled_autograd import compiled_autograd_on, keep_cache_apart
from ...runtime.internals.control_flow import compiling_for_torch
from ...runtime.internals.hook_points import hook
from ...runtime.internals.modes import dispatch_modes_off
from ...runtime.program.program import Program
from ...runtime.program.run import nodes_behind
from ..eager.collectors.steps import outline
from .backend import Backend, compiling
from .compilation import AutogradNode, Compilation

NOTE = "Forward ran eagerly. Compiled autograd captured its backward, shown here as ATen ops."

_NODE_CALL = re.compile(r"(\S+) \(NodeCall (\d+)\)")


def compile_backward(program: Program, progress: Callable[[str], None]) -> Compilation:
    if program.settings.fake:
        why = "Compiled autograd needs real tensors, and this capture was made with fake=True."
        return Compilation(failure=Failure("NotImplementedError", why, "backward"))
    with compiling(program, progress) as backend, ExitStack() as stack:
        keep_cache_apart(stack)
        engine = _Engine(backend)
        stack.callback(engine.lent.clear)
        hook(stack, "torch.autograd._engine_run_backward")(engine.run)
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        compiling_for_torch(stack, nullcontext)
        backend.note(backend.run.step(program.fn, "train", backend))
    return backend.result


class _Engine:
    """Runs autograd's engine under compiled autograd."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._times: Counter[tuple[str, ...]] = Counter()
        self._is_running = False
        self.lent: list[Callable[..., Any]] = []

    def run(self, stock: Any, roots: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_running or not self._backend.is_active_here():
            return stock(roots, *args, **kwargs)
        forward_ids = self._forward_ids(nodes_behind(roots))
        self._is_running = True
        with ExitStack() as stack:
            stack.callback(setattr, self, "_is_running", False)
            stack.enter_context(dispatch_modes_off())  # The engine refuses to capture under a mode.
            roots = _behind_a_new_function(roots)
            order = _capture_order(roots)
            stack.enter_context(self._backend.in_charge())
            compiler = self._lent(lambda module: self._compile(module, order, forward_ids))
            stack.enter_context(compiled_autograd_on(compiler))
            return stock(roots, *args, **kwargs)

    def _forward_ids(self, nodes: list[Any]) -> dict[Any, str | None]:
        """The eager stage has met the same autograd graph, unless the code took another path."""
        names = outline(nodes)
        runs = self._backend.run.program.history.forward_ids.get(names, [])[self._times[names] :]
        self._times[names] += 1
        return dict(zip(nodes, runs[0], strict=True)) if runs else {}

    def _compile(self, module: fx.GraphModule, order: list[Any], ids: dict[Any, str | None]) -> Callable[..., Any]:
        # Without a stack trace of their own, dynamo gives nodes their line in the generated code.
        found = {node.name: _NODE_CALL.search(node.meta.pop("stack_trace", "")) for node in module.graph.nodes}
        calls = {name: (match[1], int(match[2])) for name, match in found.items() if match}
        names = [node and node.name() for node in order]
        fits = all(index < len(names) and names[index] in (None, name) for name, index in calls.values())
        file = module.forward.__code__.co_filename
        for number, line in enumerate(module.code.splitlines(), 1):
            if call := calls.get(line.strip().partition(" ")[0]):
                name, index = call
                forward_id = ids.get(order[index]) if fits else None
                self._backend.result.autograd_nodes[file, number] = AutogradNode(
                    file, index, name.rpartition("::")[2], forward_id
                )
        compiled = self._backend.compiled(module)

        def watched(*args: Any) -> Any:
            with self._backend:
                return compiled(*args)

        return self._lent(watched)

    def _lent(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A proxy for torch's cache to hold, through which it cannot keep the model alive."""
        functions, index = self.lent, len(self.lent)
        functions.append(function)
        return lambda *args: functions[index](*args)


def _behind_a_new_function(roots: Any) -> tuple[Any, ...]:
    """The cache is keyed by the autograd graph alone. With this node in it, no other backward has our key."""

    class BackwardStart(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, root: torch.Tensor) -> torch.Tensor:
            return root.detach()

        @staticmethod
        def backward(ctx: Any, gradient: Any) -> Any:
            return gradient

    with torch.enable_grad():
        return tuple(BackwardStart.apply(root) if isinstance(root, torch.Tensor) else root for root in roots)


def _capture_order(roots: Any) -> list[Any]:
    """The autograd nodes as compiled autograd numbers them: depth first, after None for the engine's own root."""
    first = [root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots]

    def earlier(later: Any) -> list[Any]:
        return first if later is None else [node for node, _ in later.next_functions if node is not None]

    awaited = Counter(node for later in (None, *nodes_behind(roots)) for node in earlier(later))
    order: list[Any] = []
    ready: list[Any] = [None]
    while ready:
        order.append(ready.pop())
        for node in earlier(order[-1]):
            awaited[node] -= 1
            if awaited[node] == 0:
                ready.append(node)
    return order

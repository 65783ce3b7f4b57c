"""Gives the recorded tensors and scopes the names that the user knows them by."""

from __future__ import annotations

from inspect import getattr_static

from torch import nn

from ...model.graph import Scope
from ...runtime.program.names import Names
from .recorder import Recorder


def name_everything(recorder: Recorder, names: Names, modules: dict[Scope, nn.Module]) -> None:
    """Only once the run is over is it known which modules it used, and so which is the main one."""
    outside = [(tensor, value) for ref, value in recorder.values.outside if (tensor := ref()) is not None]
    # A weightless module that is made on the fly, such as a loss, counts as a part of its caller.
    called = [m for scope, m in modules.items() if scope.parent is None or any(True for _ in m.parameters())]
    names.settle(called, [tensor for tensor, _ in outside])
    for tensor, value in outside:
        value.name, value.role = names.of(tensor)
    for ref, stored in recorder.gradients:
        if (leaf := ref()) is not None and (name := names.of(leaf)[0]):
            for value in stored:
                value.name, value.role = f"{name}.grad", "gradient"
    # A tensor that forward reads is more than a seed, as `y` is in `y.backward(y)`.
    in_forward = (value for node in recorder.log.nodes() if node.call.phase == "forward" for value in node.inputs)
    for value in recorder.seeds.difference(in_forward):
        value.role = "gradient"
    placed: set[Scope] = set()

    def place(scope: Scope | None) -> str:
        if scope is not None and scope not in placed:
            placed.add(scope)
            path, outer = names.path(modules[scope]) if scope in modules else None, place(scope.parent)
            scope.module = outer if path is None else path
            scope.is_torchs = scope in modules and _runs_torchs_code(modules[scope])
        return scope.module if scope else ""

    for scope in {node.call.scope for node in recorder.log.nodes()}:
        place(scope)


def _runs_torchs_code(module: nn.Module) -> bool:
    return str(getattr(getattr_static(type(module), "forward"), "__module__", "")).startswith("torch.")

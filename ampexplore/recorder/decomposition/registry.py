"""What the dispatcher holds for an operator, and what follows from it."""

from __future__ import annotations

import inspect
import os
import re
from typing import Any

import torch

from ...model.decomposition import Registration, Why
from ...model.graph import Node
from ...runtime.internals import frames
from ...runtime.internals.custom_ops import declared_function, definition_of
from ...runtime.internals.dispatcher import DispatchKey, backend_key, dump_of_kernels, find_op
from ...runtime.internals.ops import Op, describe

COMPOSITE = "CompositeImplicitAutograd"
_ANY_BACKEND = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
_DUMPED_KERNEL = re.compile(r"^(\w+)(?:\[alias\])?: (fallthrough )?registered at (.+?):(\d+) ::", re.MULTILINE)


class Registry:
    """Reads each op once. Ask it while our own autocast kernels are not installed."""

    def __init__(self, device: str) -> None:
        self.backend: str = backend_key(device)
        self._found: dict[str, tuple[Registration, ...]] = {}

    def registrations(self, op: Op) -> tuple[Registration, ...]:
        if op.name not in self._found:
            dumped = _DUMPED_KERNEL.findall(dump_of_kernels(op.qualified))
            self._found[op.name] = (
                *(Registration(op.name, key, "fallthrough" if skip else _place(*at)) for key, skip, *at in dumped),
                *(
                    Registration(op.name, getattr(key, "name", str(key)), defined_at(kernel), tracing_only=True)
                    for key, kernel in op.overload.py_kernels.items()
                ),
            )
        return self._found[op.name]

    def kernel(self, op: Op) -> Registration | None:
        """What runs the op on this backend, in the dispatcher's order of preference."""
        found = {entry.key: entry for entry in self.registrations(op) if not entry.tracing_only}
        return next((found[key] for key in (self.backend, *_ANY_BACKEND, COMPOSITE) if key in found), None)

    def splits(self, op: Op) -> bool:
        kernel = self.kernel(op)
        return kernel is not None and kernel.key == COMPOSITE

    def why(self, op: Op) -> Why:
        """Why an op splits or stays whole in eager."""
        kernel, name = self.kernel(op), qualified_name(op)
        if kernel is None:
            return Why(f"{name} stays whole: it has no {COMPOSITE} kernel to split it.")
        if kernel.key == COMPOSITE:
            text = (
                f"{name} splits: it has a {COMPOSITE} kernel and none for {self.backend}, so the dispatcher "
                "replaces it with the ops that this kernel calls, before a backend sees it."
            )
        elif kernel.key == self.backend:
            beside = f", which eager prefers to its {COMPOSITE} kernel" if op.composite else ""
            text = f"{name} stays whole: it has a {self.backend} kernel{beside}."
        else:
            text = f"{name} stays whole: its {kernel.key} kernel serves every backend, below autograd."
        # The dispatcher has only a wrapper around a function that was declared with custom_op.
        declared = declared_function(definition_of(op.qualified))
        return Why(text, defined_at(declared) or kernel.source)


def op_of(node: Node) -> Op | None:
    """The operator of a node that is one, and is still registered."""
    namespace, _, name = node.op.partition(".")
    if name.count(".") != 1 or namespace in ("torch", "higher_order"):
        return None
    try:
        return describe(find_op(f"{namespace}::{name}"))
    except AttributeError:
        return None


def tracing_kernel(op: Op) -> Any:
    """The kernel in the Python dispatcher that takes an op's place before autograd, while a compiler traces."""
    return op.overload.py_kernels.get(DispatchKey.Autograd)


def qualified_name(op: Op) -> str:
    return op.name.removesuffix(".default")


def defined_at(function: Any) -> str:
    function = inspect.unwrap(getattr(function, "func", function))
    code = getattr(function, "__code__", None)
    return _place(code.co_filename, code.co_firstlineno) if code else ""


def _place(file: str, line: object) -> str:
    """Torch's files by their path in its repository, and any other by its name alone."""
    if frames.owner(file) == "torch":
        file = os.path.relpath(file, os.path.dirname(os.path.dirname(torch.__file__)))
    elif within := re.search(r"(?:aten/src|torch/csrc)/.*", file.replace("\\", "/")):
        file = within.group()
    elif file == "/dev/null":  # Torch's word for a Python kernel whose line it did not keep.
        return "Python"
    else:
        file = frames.label(file)
    return f"{file.replace(os.sep, '/')}:{line}"

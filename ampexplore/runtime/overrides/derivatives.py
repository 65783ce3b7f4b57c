"""Makes sure that what is traced for an op has a derivative.

Torch would trace an op without one into a backward graph that gives no gradients, and say nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..internals.autograd import next_sequence_number, sequence_number
from ..internals.compat import GENERATED_FOR_OP
from ..internals.custom_ops import backward_of, definition_of
from ..internals.dispatcher import DispatchKey, is_key_off
from ..internals.modes import TorchDispatchMode
from ..internals.ops import Args, Kwargs, OpOverload, describe, schema_of, tensors_among


def is_needed(args: Args, kwargs: Kwargs) -> bool:
    """Whether autograd will record a call with these arguments."""
    is_on = torch.is_grad_enabled() and not is_key_off(DispatchKey.AutogradFunctionality)
    return is_on and any(tensor.requires_grad for tensor in tensors_among(args, kwargs.values()))


def checked(subject: str, run: Callable[[], Any]) -> tuple[Any, list[Any]]:
    """The result, and the autograd nodes that were made for it. `subject` begins the error's message."""
    first_number = next_sequence_number()
    with _CustomOps() as seen:
        result = run()
    results = [tensor for tensor in tensors_among([result]) if tensor.is_floating_point() or tensor.is_complex()]
    nodes = _nodes_since(first_number, results)
    _check(subject, results, nodes, list(seen.ops))
    return result, nodes


class _CustomOps(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.ops: dict[Any, None] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        if isinstance(func, OpOverload) and describe(func).foreign:
            self.ops[func] = None
        return func(*args, **(kwargs or {}))


def _nodes_since(first: int, results: list[torch.Tensor]) -> list[Any]:
    nodes: dict[Any, None] = {}
    waiting = [tensor.grad_fn for tensor in results]
    for node in waiting:
        is_new = node is not None and first <= sequence_number(node) < next_sequence_number()
        if node is not None and is_new and node not in nodes:
            nodes[node] = None
            waiting += [earlier for earlier, _ in node.next_functions]
    return list(nodes)


def _check(subject: str, results: list[torch.Tensor], nodes: list[Any], custom_ops: list[Any]) -> None:
    names = [node.name() for node in nodes]
    is_cut = bool(results) and not any(tensor.requires_grad for tensor in results)
    falls_back = is_cut or any("NotImplemented" in name for name in names)
    missing = []
    for custom in custom_ops:
        generated = GENERATED_FOR_OP + str(custom).replace(".", "_")
        if definition := definition_of(schema_of(custom).name):
            lacks = backward_of(definition) is None and any(name.startswith(generated) for name in names)
        else:
            lacks = falls_back and not custom.has_kernel_for_dispatch_key(DispatchKey.Autograd)
        if lacks:
            missing.append(schema_of(custom).name)
    if missing:
        raise RuntimeError(
            f"{subject} calls {' and '.join(missing)}, which has no derivative. Register one with "
            f"torch.library.register_autograd({missing[0]!r}, backward, setup_context=...), "
            "or compile under torch.no_grad()."
        )
    if falls_back:
        raise RuntimeError(
            f"{subject} has no derivative: its operands need gradients, and none leads back from its "
            "result. Give it one with torch.library.register_autograd or a torch.autograd.Function, "
            "or compile under torch.no_grad()."
        )

"""The functions behind an op that was declared with `torch.library`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def definition_of(op_name: str) -> Any:
    """What `@custom_op` returned for this op. None for an op that was declared in another way."""
    return getattr(torch._library.custom_ops, "OPDEFS", {}).get(op_name)


def qualified_name(definition: Any) -> str:
    return str(definition._qualname)


def backward_of(definition: Any) -> Callable[..., Any] | None:
    """The function that was given to `register_autograd`."""
    return definition._backward_fn


def declared_function(thing: Any) -> Any:
    """The function under `@custom_op`. Anything but such a definition is given back as it is."""
    return getattr(thing, "_init_fn", thing)


def declared_overload(thing: Any) -> Any:
    """The op that `@custom_op` has registered. Anything but such a definition is given back as it is."""
    return getattr(thing, "_opoverload", thing)


def fake_kernel_of(op_name: str) -> Callable[..., Any] | None:
    """The function that was given to `register_fake`."""
    if definition := definition_of(op_name):
        return definition._abstract_fn
    kernel = torch._library.simple_registry.singleton.find(op_name).fake_impl.kernel
    return kernel.func if kernel else None

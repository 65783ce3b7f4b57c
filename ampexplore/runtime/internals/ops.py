"""What an operator's schema and registrations say about it, worked out once."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket

from ...model.graph import NodeKind, is_collective
from ...model.op_names import ASSERTING
from .dispatcher import has_kernel
from .lookup import private

# An op that takes functions, such as `cond`, and the base that it shares with `OpOverload`.
HigherOrderOperator = private("torch._ops.HigherOrderOperator")
OperatorBase = private("torch._ops.OperatorBase")

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_TORCH_NAMESPACES = frozenset(
    "aten prim prims profiler c10d _c10d_functional _c10d_functional_autograd c10d_functional _dtensor fsdp "
    "quantized mkldnn".split()
)
_CASTS = frozenset(["_to_copy", "copy_", "copy", "convert_element_type"])
_UNDECLARED_VIEWS = frozenset(["_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"])
_ALLOCATORS = frozenset(
    "empty empty_like empty_strided empty_permuted new_empty new_empty_strided resize_ resize_as_".split()
)
_OVERWRITERS = frozenset(
    "copy_ _foreach_copy_ fill_ zero_ normal_ uniform_ bernoulli_ random_ exponential_ geometric_ cauchy_ "
    "log_normal_".split()
)
_REARRANGERS = frozenset(
    "view _unsafe_view _reshape_alias t transpose permute squeeze unsqueeze detach alias lift_fresh".split()
)
_PROMOTERS = frozenset("cat stack where mse_loss smooth_l1_loss huber_loss floor_divide rsub".split())
_SCALARS = frozenset([int, float, bool, type(None), torch.dtype, torch.device, torch.layout])
_HOLDERS = ("Tensor", "Generator", "Storage", "Any", "__torch__")
_NUMERIC = ("Tensor", "number", "float", "Optional[number]", "Optional[float]")
_FUSED_ATTENTION = re.compile(r"_scaled_dot_product_\w+_attention(_for_cpu|_overrideable)?|_\w+_attention_forward")
_RUNNING_STATISTICS = ("running_mean", "running_var")


@dataclass(slots=True, frozen=True, eq=False)
class Op:
    """Facts about one overload.

    - `run` calls it, without the Python frame that `overload` would add.
    - `writes`: position and name of the arguments that it writes. `quiet_writes`: those that it
      writes without saying so in its schema.
    - `allocates`: its result holds whatever was in memory. `overwrites`: it fills all that it writes.
    - `reads_contents`: it needs its operands' values. `rearranges`: it is a view of all the same elements.
    - `copies`: its result is a new tensor of the same elements, perhaps rounded.
    - `foreign`: it is not one of torch's own.
    - `asserts`: on an accelerator, a bad operand ends the device's context.
    - `has_scratch_results`: its results after the first are only for its own backward, as attention's logsumexp
      is, which CUDA pads with +inf.
    - `holders`, `number_slots`: position and name of the arguments that may be more than plain values, and of
      those that may be a Python number.
    - `is_unary`: its first argument is a tensor, and no other can hold one.
    """

    overload: Any
    run: Callable[..., Any]
    name: str
    qualified: str
    base: str
    kind: NodeKind
    writes: tuple[tuple[int, str], ...]
    quiet_writes: tuple[tuple[int, str], ...]
    allocates: bool
    overwrites: bool
    reads_contents: bool
    rearranges: bool
    copies: bool
    promotes: bool
    random: bool
    composite: bool
    foreign: bool
    collective: bool
    asserts: bool
    has_scratch_results: bool
    holders: tuple[tuple[int, str], ...]
    number_slots: tuple[tuple[int, str], ...]
    is_unary: bool
    bookkeeping: bool


@lru_cache(maxsize=4096)
def describe(overload: Any) -> Op:
    schema = overload._schema
    namespace, base = schema.name.split("::")
    qualified = overload.name()
    slots = list(enumerate(schema.arguments))
    writes = tuple((i, a.name) for i, a in slots if a.alias_info and a.alias_info.is_write)
    if namespace == "c10d" and base.endswith("_"):  # Their schemas do not say that they fill the first argument.
        writes = ((0, schema.arguments[0].name),)
    own = namespace in _TORCH_NAMESPACES
    kind: NodeKind = "op"
    if own and base in _CASTS:
        kind = "cast"
    elif overload.is_view or (own and base in _UNDECLARED_VIEWS):
        kind = "view"
    keeps_statistics = own and "norm" in base and "backward" not in base
    bookkeeping = namespace in ("prim", "profiler") or base.startswith("sym_")
    composite = not bookkeeping and has_kernel(qualified, "CompositeImplicitAutograd")
    return Op(
        overload=overload,
        run=overload._op if type(overload) is OpOverload else overload,
        name=str(overload),
        qualified=qualified,
        base=base if own else f"{namespace}.{base}",
        kind=kind,
        writes=writes,
        quiet_writes=tuple((i, a.name) for i, a in slots if keeps_statistics and a.name in _RUNNING_STATISTICS),
        allocates=own and base in _ALLOCATORS,
        overwrites=not own or base in _OVERWRITERS or any(a.is_out for _, a in slots),
        reads_contents=kind != "view" and not (own and base in _ALLOCATORS) and not base.endswith("_like"),
        rearranges=own and base in _REARRANGERS and schema.overload_name != "dtype" and not composite,
        copies=own and base in ("clone", "_to_copy"),
        promotes=own and (torch.Tag.pointwise in overload.tags or base in _PROMOTERS),
        random=any("Generator" in str(a.type) for _, a in slots),
        composite=composite,
        foreign=not own,
        collective=is_collective(str(overload)),
        asserts=own and base.rstrip("_") in ASSERTING,
        has_scratch_results=own and bool(_FUSED_ATTENTION.fullmatch(base)),
        holders=tuple((i, a.name) for i, a in slots if any(word in str(a.type) for word in _HOLDERS)),
        number_slots=tuple((i, a.name) for i, a in slots if kind == "op" and str(a.type) in _NUMERIC),
        is_unary=own and [(i, str(a.type)) for i, a in slots if "Tensor" in str(a.type)] == [(0, "Tensor")],
        bookkeeping=bookkeeping,
    )


def schema_of(overload: Any) -> Any:
    """An overload's signature. It has a `name`, `arguments` and `returns`, and prints as torch declares it."""
    return overload._schema


def tensors_among(*groups: Iterable[Any]) -> list[torch.Tensor]:
    """The tensors in an operator's arguments or results, in order."""
    found = []
    for group in groups:
        for item in group:
            if (kind := type(item)) is torch.Tensor:
                found.append(item)
            elif kind in _SCALARS:
                continue
            elif isinstance(item, (list, tuple)):
                if item and not isinstance(item[0], int):
                    found += tensors_among(item)
            elif isinstance(item, torch.Tensor):
                found.append(item)
    return found


def tensors_at(slots: tuple[tuple[int, str], ...], args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
    return tensors_among(args[i] if i < len(args) else kwargs.get(name) for i, name in slots)

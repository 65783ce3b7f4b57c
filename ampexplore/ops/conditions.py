"""A condition is one way to call the op.

Its operands are made from the example's by lines of plain torch. The check runs those very lines, and a finding prints
them, so the code that it hands over makes the tensors that showed the fault.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, NamedTuple

import torch

from .example import Example, Operand, Tensors

OWN_BACKEND = "own"  # Stands for the backend and the options that the user has compiled the op with.


class Family(Enum):
    """What a condition varies. Each has the heading of its rows, and the name of the check that reports its faults."""

    EXAMPLE = "Examples", "op-values"
    DTYPE = "Dtypes", "op-values"
    MIXED = "Mixed dtypes", "op-mixed-dtypes"
    AUTOCAST = "Autocast", "op-autocast"
    MODE = "Grad modes", "op-grad-mode"
    REUSE = "Reuse", "op-reuse"
    RANGE = "Values", "op-range"
    COMPILED = "Compiled", "op-compiled"
    DERIVATIVE = "Finite differences", "op-derivative"
    LAYOUT = "Layouts", "op-layout"
    GRADIENT_LAYOUT = "Incoming gradients", "op-gradient-layout"
    SIZE = "Sizes", "op-size"

    def __init__(self, heading: str, check: str) -> None:
        self.heading, self.check = heading, check


class Reuse(Enum):
    NONE = "none"
    SECOND_BACKWARD = "backward runs twice, and the second counts"
    SECOND_FORWARD = "forward runs again on other values, before the first call's results are used"


class Assignment(NamedTuple):
    """`name = expression`. The expression may read the operands, `torch`, and the generator `g`."""

    name: str
    expression: str


@dataclass(frozen=True, eq=False)
class Condition:
    """`name` is its row in the table, and `phrase` opens a sentence about it, as "Under bfloat16 autocast" does.

    - `dtype`: that of the activations, if they are floats.
    - `numbers`: the sizes among the arguments that change with the tensors' sizes.
    - `frozen`: the operands that need no gradient here, though they do in the example.
    - `incoming`: an expression in `dy` that lays out each incoming gradient.
    - `only_output`: the one output that gets a gradient.
    - `backend`: that of `torch.compile`, with `fullgraph`.
    - `varied`: the operands whose layout or values it is about.
    - `has_extreme_values`: its values are far from the example's, or its sizes so small that a norm may be near zero.
    - `is_scaled_up`: its values are large, and may saturate the op.
    - `is_far_fetched`: callers may never do this, so an error that the op raises is no fault.
    - `is_expanded`: several elements of an operand, or of the incoming gradient, are one piece of memory.
    - `has_finite_poison`: new memory holds a large number, and not NaN.
    """

    name: str
    phrase: str
    family: Family
    example: Example
    dtype: str | None
    assignments: tuple[Assignment, ...] = ()
    numbers: Mapping[int, int] = field(default_factory=dict)
    autocast: str | None = None
    mode: str = "train"
    frozen: frozenset[str] = frozenset()
    incoming: str = "dy"
    only_output: str | None = None
    reuse: Reuse = Reuse.NONE
    backend: str | None = None
    fullgraph: bool = True
    varied: tuple[str, ...] = ()
    has_extreme_values: bool = False
    is_scaled_up: bool = False
    is_far_fetched: bool = False
    is_expanded: bool = False
    has_finite_poison: bool = False

    @classmethod
    def of(cls, example: Example, name: str = "example", phrase: str = "On the example") -> Condition:
        return cls(name, phrase, Family.EXAMPLE, example, example.dtype)

    def variant(self, family: Family, name: str, phrase: str, **changes: Any) -> Condition:
        return replace(self, family=family, name=name, phrase=phrase, **changes)

    def then(self, operands: Iterable[Operand], template: str) -> Condition:
        """The same with each of these operands changed further. `{0}` in the template is the operand."""
        more = tuple(Assignment(operand.name, template.format(operand.name)) for operand in operands)
        return replace(self, assignments=self.assignments + more)

    def cast(self, dtype: str | None, operands: Iterable[Operand] | None = None) -> Condition:
        """The same in another dtype: by default for all operands that have the example's."""
        if dtype is None or (operands is None and dtype == self.example.dtype):
            return self
        if operands is None:
            main = getattr(torch, self.example.dtype or "float32")
            operands = [operand for operand in self.example.floats if operand.tensor.dtype is main]
        others = [operand for operand in operands if operand.tensor.dtype is not getattr(torch, dtype)]
        return replace(self.then(others, f"{{0}}.to(torch.{dtype})"), dtype=dtype)

    def labelled_with_dtype(self) -> Condition:
        """The same, with its dtype in its name and its phrase if that is not the example's."""
        if self.dtype == self.example.dtype:
            return self
        return replace(self, name=f"{self.name}, {self.dtype}", phrase=f"{self.phrase}, in {self.dtype}")

    @property
    def is_as_given(self) -> bool:
        """Whether it is one of the user's own examples, unchanged."""
        return self.family is Family.EXAMPLE and not self.assignments

    def needs_grad(self, operand: Operand) -> bool:
        return operand.tensor.requires_grad and operand.name not in self.frozen

    def tensors(self, seed: int) -> Tensors:
        """Run the assignments. The results may share memory with the example, and must not be written."""
        variables: dict[str, Any] = {name: _detached(operand) for name, operand in self.example.operands.items()}
        scope = {"torch": torch, "g": torch.Generator().manual_seed(seed)}
        for name, expression in self.assignments:
            variables[name] = eval(expression, scope, variables)
        return variables

    def laid_out(self, gradient: torch.Tensor) -> torch.Tensor:
        """An incoming gradient as this condition hands it over. One that has too few dimensions stays as it is."""
        try:
            return eval(self.incoming, {"torch": torch, "dy": gradient})
        except (IndexError, RuntimeError):
            return gradient


def _detached(operand: Operand) -> torch.Tensor:
    """A subclass, such as a quantised weight, may not bear even that."""
    return operand.tensor.detach() if operand.tensor.requires_grad or not operand.is_subclass else operand.tensor

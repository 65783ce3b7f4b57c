"""What torch's decomposition tables make of one op, traced on fake tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from ...analysis.upcasts import marked
from ...model.decomposition import LEVEL_TITLES, Expansion, Level, Step, Why
from ...model.op_names import MATRIX_KERNELS
from ...runtime.internals.decompositions import Table, core_table, import_lowerings, inductor_table, reference_table
from ...runtime.internals.dispatcher import python_dispatcher_on, unobserved
from ...runtime.internals.modes import TorchDispatchMode
from ...runtime.internals.ops import Args, Kwargs, Op, describe, schema_of, tensors_at
from ..eager.specs import Invocation, blank, dtypes_in, fake_mode, invocation, trouble
from .registry import COMPOSITE, Registry, defined_at, qualified_name, tracing_kernel

_TABLE_NAMES = {"core": "the core ATen table", "inductor": "inductor's table", "prims": "torch's reference table"}


_core_table = cache(core_table)


def _table(level: Level) -> Table:
    if level == "core":
        return _core_table()
    if level == "prims":
        return reference_table()
    return inductor_table()


class References:
    """Expands equal ops once."""

    def __init__(self, registry: Registry) -> None:
        self._registry, self._fake = registry, fake_mode()
        self._done: dict[Any, tuple[Expansion, ...]] = {}

    def of(self, op: Op, called: Invocation | None, ran: Step) -> tuple[Expansion, ...]:
        key = called.key if called else (op.name, ran.out_dtypes)
        if key not in self._done:
            traced = self._traced_dtypes(op, called) or ran.out_dtypes
            expansions = (self._expansion(level, op, called, ran, traced) for level in LEVEL_TITLES)
            self._done[key] = tuple(_compared(expansion, ran) for expansion in expansions)
        return self._done[key]

    def _traced_dtypes(self, op: Op, called: Invocation | None) -> tuple[str, ...]:
        """What a compiler takes the whole op to return. A fake kernel can disagree with the real one."""
        if called is None or op.kind == "view":
            return ()
        try:
            with self._tracing():
                args, kwargs = called.arguments(blank)
                return dtypes_in(op.overload(*args, **kwargs))
        except Exception:
            return ()

    def _expansion(
        self, level: Level, op: Op, called: Invocation | None, ran: Step, traced: tuple[str, ...]
    ) -> Expansion:
        name = qualified_name(op)
        if level == "prims" and op.base in MATRIX_KERNELS:  # Whether its reference widens says nothing of it.
            return Expansion(level, "matrix", _whole(level, op, {}), traced)
        try:
            table = _table(level)
            may_split = op.overload in table or op.writes or tracing_kernel(op) or self._registry.splits(op)
            if not may_split or torch.Tag.inplace_view in op.overload.tags:
                return Expansion(level, "whole", _whole(level, op, {}), traced)
            if called is None:
                why = Why(f"The rule for {name} was not followed: only ops on dense tensors and plain values are.")
                return Expansion(level, "unknown", why)
            expander = _Expander(level, table, self._registry)
            returns, steps = self._trace(expander, op, called), expander.steps
        except Exception as error:
            if isinstance(error, AttributeError) and level == "inductor" and import_lowerings():
                return self._expansion(level, op, called, ran, traced)
            return Expansion(level, "unknown", Why(f"The rule for {name} could not be followed: {trouble(error)}."))
        if [step.op for step in steps] == [op.name] and not steps[0].via:
            return Expansion(level, "whole", steps[0].why, returns)
        why = self._why_split(level, table, op, expander.first_rule)
        return Expansion(level, "split", why, returns, tuple(marked(steps, ran)))

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        with unobserved(), torch.inference_mode(False), torch.no_grad(), self._fake, python_dispatcher_on():
            yield

    def _trace(self, expander: _Expander, op: Op, called: Invocation) -> tuple[str, ...]:
        swap = tracing_kernel(op)
        with self._tracing():
            args, kwargs = called.arguments(blank)
            run = swap or op.overload
            if swap or op.writes:  # Compilers remove mutation before they consult a table.
                run = torch.func.functionalize(run)
            with expander:
                result = run(*args, **kwargs)
        return dtypes_in(result) or dtypes_in(tensors_at(op.writes, args, kwargs))

    def _why_split(self, level: Level, table: Table, op: Op, first_rule: Op | None) -> Why:
        name = qualified_name(op)
        if swap := tracing_kernel(op):
            cause = Why(
                f"While a compiler traces, a kernel in the Python dispatcher replaces {name}.", defined_at(swap)
            )
        elif op.writes:
            cause = Why(f"Compilers replace {name} with its functional form, which writes to no argument.")
        elif op.overload in table:
            return Why(f"{name} splits: {_TABLE_NAMES[level]} has a rule for it.", defined_at(table[op.overload]))
        else:
            return self._registry.why(op)
        if first_rule is None:
            return cause
        then = f"Then {_TABLE_NAMES[level]} splits {qualified_name(first_rule)}."
        return Why(f"{cause.text} {then}", defined_at(table[first_rule.overload]))


class _Expander(TorchDispatchMode):
    """Applies a table's rules as far as they go, as AOTAutograd does, and lists the ops that remain."""

    def __init__(self, level: Level, table: Table, registry: Registry) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.first_rule: Op | None = None
        self._level, self._table, self._registry = level, table, registry
        self._open: list[tuple[Op, str, Invocation | None]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        op = describe(func)
        if op.bookkeeping or (op.base == "copy_" and not self._open):  # Functionalization's write-back.
            return func(*args, **kwargs)
        rule = None if self._level == "prims" and op.base in MATRIX_KERNELS else self._table.get(func)
        result = self._follow(op, rule, defined_at(rule), args, kwargs) if rule else NotImplemented
        if result is NotImplemented and self._registry.splits(op):
            result = self._follow(op, func.decompose, COMPOSITE, args, kwargs)
        if result is NotImplemented:
            result = func(*args, **kwargs)
            step = step_of(op, (args, kwargs), result)
            self.steps.append(replace(step, via=tuple(outer.base for outer, *_ in self._open), why=self._why(op)))
        return result

    def _follow(self, op: Op, rule: Callable[..., Any], source: str, args: Args, kwargs: Kwargs) -> Any:
        entry, before = (op, source, invocation(op.overload, args, kwargs)), len(self.steps)
        if entry in self._open:  # The rule has called its own op again.
            return NotImplemented
        self._open.append(entry)
        with self:
            result = rule(*args, **kwargs)
        self._open.pop()
        if result is NotImplemented:
            del self.steps[before:]
        elif not self._open and source != COMPOSITE:
            self.first_rule = self.first_rule or op
        return result

    def _why(self, op: Op) -> Why:
        whole = _whole(self._level, op, self._table)
        ruled = [(outer, source) for outer, source, _ in self._open if source != COMPOSITE]
        if not ruled:
            return whole
        outer, source = ruled[-1]
        return Why(f"From the rule for {qualified_name(outer)}. {whole.text}", source)


def step_of(op: Op, operands: Any, result: Any) -> Step:
    is_view = op.kind == "view" or (op.name.startswith("prims.") and schema_of(op.overload).returns[0].alias_info)
    return Step(op.name, dtypes_in(operands), dtypes_in(result), "view" if is_view and not op.writes else op.kind)


def _compared(expansion: Expansion, ran: Step) -> Expansion:
    if expansion.outcome == "unknown" or expansion.returns == ran.out_dtypes:
        return expansion
    here, there = (", ".join(dtypes) for dtypes in (expansion.returns, ran.out_dtypes))
    text = f"{expansion.why.text} Traced, it returns {here}, where the kernel returned {there}."
    return replace(expansion, why=expansion.why._replace(text=text))


def _whole(level: Level, op: Op, table: Table) -> Why:
    name, title = qualified_name(op), _TABLE_NAMES[level]
    if level == "prims" and op.base in MATRIX_KERNELS:
        return Why(f"{name} is a matrix kernel: the dtype that it accumulates in is up to the backend.")
    if op.name.startswith("prims."):
        return Why(f"{name} is a primitive.")
    if op.overload in table:
        text = f"{name} stays whole: its rule in {title} declines these arguments."
        return Why(text, defined_at(table[op.overload]))
    if level == "core" and torch.Tag.core in op.overload.tags:
        return Why(f"{name} stays whole: it belongs to core ATen.")
    return Why(f"{name} stays whole: {title} has no rule for it.")

"""Patches for the faults whose cause is in Python. Each is run under the conditions that showed the fault."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from ..analysis.search import prune_once
from ..analysis.words import count, listing
from ..fixes import decorators
from ..fixes.editor import CannotEdit, Editor
from ..fixes.source import Proposal
from ..fixes.swap import CannotRun
from ..fixes.workspace import SourceChange, Workspace
from ..model.graph import Site
from ..runtime.internals.custom_ops import definition_of
from ..runtime.internals.dispatcher import AUTOCAST_KEYS, autocast_key, keys_off, library_for_block
from ..runtime.internals.ops import Op
from ..runtime.internals.structures import map_tensors
from .attempts import OpAttempt
from .calling import Victim
from .captures import program_under, recorded
from .conditions import Family
from .definitions import Definitions, site_of
from .faults import OpFault
from .tester import Tester

_MOST_CONDITIONS = 16


class OpPatch(NamedTuple):
    """A `diff` with its `advice`, and a sentence on the run that `confirmed` it."""

    diff: str
    advice: str
    confirmed: str


class Patcher:
    """Looks for the patch of one fault. `first` is the attempt on the example."""

    def __init__(self, tester: Tester, fault: OpFault, definitions: Definitions, first: OpAttempt) -> None:
        self._tester, self._fault, self._definitions, self._first = tester, fault, definitions, first
        self._attempts = [fault.attempt, *fault.others][:_MOST_CONDITIONS]

    def patch(self) -> OpPatch | None:
        fault, definitions = self._fault, self._definitions
        rules = self._tester.subject.program.settings.rules
        overwrites_gradient = fault.damage and fault.damage.victim is Victim.INCOMING_GRADIENT
        if fault.check == "op-layout":
            sites = [*definitions.forwards, *filter(None, [definitions.outermost])]
            search: Callable[[], SourceChange | None] = partial(self._converting, sites, "contiguous")
        elif fault.check == "op-gradient-layout":
            search = partial(self._converting, definitions.backwards, "contiguous")
        elif fault.check == "op-overwrites" and overwrites_gradient:
            search = partial(self._converting, definitions.backwards, "clone")
        elif fault.condition.family is Family.AUTOCAST and not definitions.other_device(rules):
            search = self._for_autocast
        else:
            return None
        sites = [*definitions.forwards, *definitions.backwards, *filter(None, [definitions.outermost])]
        # The editor knows only the code that has run, so this is the condition under which most does.
        program, recording = recorded(program_under(self._tester.subject, self._first.condition))
        self._workspace = Workspace(program, recording, [site.file for site in sites], also=sites)
        if (change := search()) is None:
            return None
        where = f" Apply it in {change.folder}." if change.folder else ""
        shown = f"the {count(len(fault.others) + 1, 'condition')}".replace(" 1 ", " ")
        if len(self._attempts) <= len(fault.others):
            shown = f"{len(self._attempts)} of {shown}"
        confirmed = f"With this patch, the fault is gone under {shown} that showed it, and the example is no worse."
        return OpPatch(change.diff, change.proposal.advice + where, confirmed)

    def _mends(self, in_place: AbstractContextManager[Any]) -> bool:
        """Whether, within this block, the fault is gone and no result has become wrong or been refused."""
        try:
            with in_place, self._tester.subject.session():
                return all(self._is_mended(before) for before in dict.fromkeys([*self._attempts, self._first]))
        except CannotRun:
            return False

    def _is_mended(self, before: OpAttempt) -> bool:
        after = self._tester.attempt(before.condition)
        # What is wrong on the example too, or in the fake kernel, is another fault's.
        others = self._first.with_outcome("wrong")
        if self._fault.damage:
            if any(damage.victim is self._fault.damage.victim for damage in after.damages):
                return False
            others |= before.with_outcome("wrong")
        if before.wrong_fakes and after.wrong_fakes and not self._first.wrong_fakes and before.condition.autocast:
            return False
        return after.failure is None and after.is_judged and {one.result.name for one in after.wrong} <= others

    def _tried(self, proposal: Proposal) -> SourceChange | None:
        change = next(self._workspace.changes([proposal], 1), None)
        return change if change and self._mends(self._workspace.edited(change)) else None

    def _converting(self, sites: list[Site], method: str) -> SourceChange | None:
        """Call a method on the tensors among a function's parameters, in its first line."""
        for site in sites:
            with suppress(CannotEdit):
                editor, definition = self._definition(site)
                names = _tensor_parameters(editor, definition)
                tried = partial(self._with_conversions, editor, definition, method)
                if names and tried(names):
                    return tried(prune_once(names, lambda rest, tried=tried: bool(rest and tried(rest))))  # type: ignore[misc]
        return None

    def _with_conversions(
        self, editor: Editor, definition: ast.FunctionDef, method: str, names: list[str]
    ) -> SourceChange | None:
        first = definition.body[1 if ast.get_docstring(definition) and len(definition.body) > 1 else 0]
        converted = [
            f"None if {name} is None else {name}.{method}()" if _may_be_none(definition, name) else f"{name}.{method}()"
            for name in names
        ]
        edit = editor.line_before(first, f"{', '.join(names)} = {', '.join(converted)}")
        advice = (
            f"Make {listing(names)} contiguous first."
            if method == "contiguous"
            else f"Write into a copy of {listing(names)}."
        )
        return self._tried(Proposal(advice, [edit]))

    def _definition(self, site: Site) -> tuple[Editor, ast.FunctionDef]:
        editor = self._workspace.editors.get(site.file)
        for node in ast.walk(editor.source.tree) if editor else ():
            if editor and isinstance(node, ast.FunctionDef) and node.lineno == site.line:
                return editor, node
        raise CannotEdit

    def _for_autocast(self) -> SourceChange | None:
        rules = self._tester.subject.program.settings.rules
        for call in self._definitions.functions:
            editor = self._workspace.editors.get(call.forward.site.file)
            for in_float32 in (False, True) if editor else ():
                with suppress(CannotEdit):
                    assert editor
                    for proposal in decorators.proposals(editor, call, rules, in_float32):
                        if change := self._tried(proposal):
                            return change
        for op in self._fault.attempt.custom_ops:
            with suppress(CannotEdit):
                if change := self._with_autocast_rule(op, rules):
                    return change
        return None

    def _with_autocast_rule(self, op: Op, rules: str) -> SourceChange | None:
        """Torch cannot take a rule back, so the run has a kernel of its own that does the same."""
        site = site_of(definition_of(op.overload.name()))
        if site is None:
            return None
        editor, definition = self._definition(site)
        device = self._tester.subject.device
        for dtype in ("float16" if self._first.condition.dtype == "float16" else "bfloat16", "float32"):
            rule = f"{definition.name}.register_autocast({editor.quoted(rules)}, {editor.spelled(f'torch.{dtype}')})"
            indent = editor.indent(definition)
            edit = editor.line_after(definition, f"\n{indent}{rule}", indent="")
            proposal = Proposal(f"Give {op.base} a rule for autocast, which casts its operands to {dtype}.", [edit])
            if self._mends(_casting(op, device, getattr(torch, dtype))):
                return next(self._workspace.changes([proposal], 1), None)
        return None


@contextmanager
def _casting(op: Op, device: str, dtype: torch.dtype) -> Iterator[None]:
    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype is not torch.float64 else tensor

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with keys_off(AUTOCAST_KEYS):
            return op.overload(*map_tensors(cast, args), **kwargs)

    try:
        with library_for_block(op.overload.namespace) as library:
            library.impl(op.overload, kernel, autocast_key(device))
            yield
    except RuntimeError as error:  # It has a rule already.
        raise CannotRun from error


def _tensor_parameters(editor: Editor, definition: ast.FunctionDef) -> list[str]:
    names = [argument.arg for argument in (*definition.args.posonlyargs, *definition.args.args)]
    return [name for name in names if any(map(editor.is_tensor, editor.mentions(name, definition, ast.Load)))]


def _may_be_none(definition: ast.FunctionDef, name: str) -> bool:
    """Whether the function has a default for the parameter, or compares it with None."""
    parameters = definition.args.args
    has_default = name in [argument.arg for argument in parameters[len(parameters) - len(definition.args.defaults) :]]
    tests = (node for node in ast.walk(definition) if isinstance(node, ast.Compare))
    return has_default or any(ast.unparse(test) in (f"{name} is None", f"{name} is not None") for test in tests)

"""One run that notes what each expression of the user's gave, and which torch functions it called.

A recording knows the line of an op. An edit must also know which name on that line is the half-precision tensor.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from ..model.dtypes import name_of
from ..model.graph import Site
from ..model.recording import Recording
from ..recorder.eager.calls import call_name
from ..rerun.plan import Format, SitePlan
from ..rerun.rerun import rerun
from ..rerun.sites import Locator
from ..rerun.watcher import Watcher
from ..runtime.internals.modes import torch_function_off
from ..runtime.internals.ops import Args, Kwargs
from ..runtime.program.program import Program
from .source import last_line
from .swap import InPlace, LiveCode, compiled

_PLACEHOLDER = "the probe of ampexplore"
_WATCHED = (ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.BinOp, ast.UnaryOp, ast.Compare, ast.IfExp)
_KEPT = (nn.Module, torch.dtype, float, int, FunctionType)
_MOST_VALUES = 256


@dataclass(slots=True)
class Seen:
    """What one expression gave, over all the times that it ran.

    - `dtypes`: of its tensors, with None if it was ever something else.
    - `values`: the modules, functions, dtypes and numbers among those, by id.
    - `calls`: the torch functions that it called itself, and not through an operand.
    """

    dtypes: set[str | None] = field(default_factory=set)
    values: dict[int, Any] = field(default_factory=dict)
    calls: set[str] = field(default_factory=set)


def probe(
    program: Program, recording: Recording, files: Iterable[LiveCode], also: Iterable[Site] = ()
) -> dict[ast.AST, Seen]:
    """By the nodes of the files' syntax trees. It watches the functions that ran an op, and those at `also`."""
    evidence, watcher = recording.evidence, _ExpressionWatcher(Locator(program))
    sites = {node.call.site for node in recording.stages["eager"].nodes}
    sites |= {event.site for event in evidence.events} | {region.site for region in evidence.regions}
    sites.update(also)
    with ExitStack() as stack:
        for live in files:
            source = live.source
            tree = ast.parse(source.text, source.file)
            originals = dict(zip(ast.walk(tree), ast.walk(source.tree), strict=True))
            _Wrapper(watcher.expressions, originals, _lines_in(source.file, sites), program.is_taped).visit(tree)
            module = compiled(ast.fix_missing_locations(tree), source.file)
            stack.enter_context(
                live.running(_bound(module, watcher), InPlace(tree, partial(_bound, watcher=watcher), False))
            )
        rerun(program, recording, SitePlan(watcher.locator), watcher)
    return {watcher.expressions[number]: seen for number, seen in watcher.seen.items()}


class _ExpressionWatcher(Watcher):
    def __init__(self, locator: Locator) -> None:
        super().__init__(locator)
        self.expressions: list[ast.AST] = []
        self.seen: dict[int, Seen] = defaultdict(Seen)
        self._open: list[int] = []

    def begin(self, number: int) -> tuple[int, int]:
        self._open.append(number)
        return number, len(self._open) - 1

    def finish(self, begun: tuple[int, int], value: Any) -> Any:
        number, depth = begun
        del self._open[depth:]  # An exception that was caught has left some open.
        seen = self.seen[number]
        with torch_function_off():
            seen.dtypes.add(name_of(value.dtype) if isinstance(value, torch.Tensor) else None)
        kept = value.__func__ if isinstance(value, MethodType) else value
        if isinstance(kept, _KEPT) and len(seen.values) < _MOST_VALUES:
            seen.values[id(kept)] = kept
        return value

    def call(self, run: Format, func: Any, args: Args, kwargs: Kwargs) -> Any:
        if self._open:
            self.seen[self._open[-1]].calls.add(call_name(func))
        return run(func, args, kwargs)


class _Wrapper(ast.NodeTransformer):
    """Turns `x` into `watcher.finish(watcher.begin(7), x)`."""

    def __init__(
        self, expressions: list[ast.AST], originals: dict[ast.AST, ast.AST], lines: Collection[int], at_top: bool
    ) -> None:
        self._expressions, self._originals, self._lines = expressions, originals, lines
        self._is_on = at_top

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, (ast.JoinedStr, ast.pattern, ast.arguments)):
            return node
        was_on = self._is_on
        if isinstance(node, (ast.FunctionDef, ast.Lambda)):
            self._is_on = any(node.lineno <= line <= last_line(node) for line in self._lines)
        self.generic_visit(node)
        self._is_on = was_on
        is_number = isinstance(node, ast.Constant) and type(node.value) in (int, float)
        is_read = isinstance(node, _WATCHED) and isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
        if not (self._is_on and (is_number or is_read)):
            return node
        self._expressions.append(self._originals[node])
        begun = _call("begin", ast.Constant(len(self._expressions) - 1))
        return ast.copy_location(_call("finish", begun, node), node)


def _call(method: str, *args: Any) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Constant(_PLACEHOLDER), method, ast.Load()), list(args), [])


def _bound(code: CodeType, watcher: _ExpressionWatcher) -> CodeType:
    """The watcher is a constant of the code, so that the user's globals gain no name."""

    def bound(constant: Any) -> Any:
        if isinstance(constant, CodeType):
            return _bound(constant, watcher)
        return watcher if isinstance(constant, str) and constant == _PLACEHOLDER else constant

    return code.replace(co_consts=tuple(map(bound, code.co_consts)))


def _lines_in(file: str, sites: Iterable[Site | None]) -> set[int]:
    return {site.line for site in sites if site and site.file == file}

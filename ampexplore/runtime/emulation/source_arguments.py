"""Recovers the arguments of an autocast region or a scaler that was made where there is no GPU.

Such an object has turned itself off and kept no trace of what it was asked, so only the source tells.
"""

from __future__ import annotations

import ast
import inspect
import linecache
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import torch

from ..internals import frames

UNKNOWN: Any = object()
Arguments = dict[str, Any]

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_PLAIN_SYNTAX = (
    *(ast.Constant, ast.Name, ast.Attribute, ast.Subscript, ast.Load, ast.Tuple, ast.List, ast.IfExp),
    *(ast.UnaryOp, ast.unaryop, ast.BinOp, ast.operator, ast.BoolOp, ast.boolop, ast.Compare, ast.cmpop),
)


def of_decorator(function: Any, kind: type) -> Arguments | None:
    """The arguments of the call to `kind` that decorates a function."""
    function = inspect.unwrap(function)
    if not isinstance(function, types.FunctionType):
        return None
    code = function.__code__
    decorators = [
        decorator
        for node, _ in _statements("".join(linecache.getlines(code.co_filename)))
        if isinstance(node, _FUNCTIONS) and _first_line(node) == code.co_firstlineno
        for decorator in node.decorator_list
    ]
    return _agreed([found for node in decorators if (found := _arguments(node, kind, function.__globals__))])


def of_stored(kind: type, thing: Any) -> Arguments | None:
    """The arguments of the call that made `thing`, sought in the code that is running now."""
    for frame in frames.outward(sys._getframe(1)):
        if frames.owner(frame.f_code.co_filename) not in ("user", "library"):
            continue
        cells = frame.f_globals.get("_ih", ())  # A notebook's inputs.
        sources = [*cells, "".join(linecache.getlines(frame.f_code.co_filename))]
        assigned = [
            (_value(target, scope), found)
            for source in sources
            if kind.__name__ in source
            for target, call, scope in _assigned_calls(source, frame)
            if (found := _arguments(call, kind, scope))
        ]
        if candidates := [found for value, found in assigned if value is thing]:
            return _agreed(candidates[-1:] if cells else candidates)
        if candidates := [found for value, found in assigned if _holds(value, thing)]:
            return _agreed(candidates)
    return None


def _holds(container: Any, thing: Any) -> bool:
    """Whether it is an item of a list, a tuple or a dict, or an attribute of an object."""
    if not isinstance(container, (list, tuple, dict)):
        container = getattr(container, "__dict__", {})
    items = container if isinstance(container, (list, tuple)) else container.values()
    return any(item is thing for item in items)


@lru_cache(maxsize=64)
def _statements(source: str) -> list[tuple[ast.AST, range | None]]:
    """Definitions and assignments, each with the lines of the function that it lies in."""

    def within(parent: ast.AST, home: range | None) -> Iterator[tuple[ast.AST, range | None]]:
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, (*_FUNCTIONS, ast.Assign, ast.AnnAssign)):
                yield node, home
            if not isinstance(node, ast.expr):
                yield from within(node, _lines(node) if isinstance(node, _FUNCTIONS) else home)

    try:
        return list(within(ast.parse(source), None))
    except (SyntaxError, ValueError):
        return []


def _first_line(function: ast.FunctionDef | ast.AsyncFunctionDef) -> int:
    return min(part.lineno for part in (function, *function.decorator_list))


def _lines(function: ast.FunctionDef | ast.AsyncFunctionDef) -> range:
    return range(_first_line(function), (function.end_lineno or function.lineno) + 1)


def _assigned_calls(source: str, frame: types.FrameType) -> Iterator[tuple[ast.expr, ast.Call, dict[str, Any]]]:
    """Assignments whose target means something to a frame, with the names that they can be read under."""
    own = {**frame.f_globals, **frame.f_locals}
    for node, home in _statements(source):
        for target, value in _bindings(node):
            if home is None or _is_seen_from(frame.f_code, target, home):
                scope = frame.f_globals if home is None else own
                yield from ((target, part, scope) for part in ast.walk(value) if isinstance(part, ast.Call))


def _is_seen_from(code: types.CodeType, target: ast.expr, home: range) -> bool:
    """Whether the code can mean what a function assigns to a target. Another function's variable is not its own."""
    if not isinstance(target, ast.Name):
        return True
    if target.id in code.co_freevars:
        return code.co_firstlineno in home
    return code.co_firstlineno == home.start


def _bindings(statement: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Each target of an assignment with its own part of the value, as in `a, b = c, d` and `a = b = c`."""

    def paired(target: ast.expr, value: ast.expr) -> Iterator[tuple[ast.expr, ast.expr]]:
        if not isinstance(target, (ast.Tuple, ast.List)):
            yield target, value
        elif isinstance(value, (ast.Tuple, ast.List)) and len(value.elts) == len(target.elts):
            for pair in zip(target.elts, value.elts, strict=True):
                yield from paired(*pair)
        else:
            for part in target.elts:
                yield from paired(part, value)

    if isinstance(statement, ast.Assign):
        for target in statement.targets:
            yield from paired(target, statement.value)
    elif isinstance(statement, ast.AnnAssign) and statement.value:
        yield statement.target, statement.value


def _arguments(call: ast.expr, kind: type, scope: dict[str, Any]) -> Arguments | None:
    """With defaults filled in, if this is a call to `kind` or to a subclass of it."""
    maker = _value(call.func, scope) if isinstance(call, ast.Call) else None
    if not (isinstance(call, ast.Call) and isinstance(maker, type) and issubclass(maker, kind)):
        return None
    signature = inspect.signature(maker.__init__)
    if all(keyword.arg for keyword in call.keywords) and not any(isinstance(a, ast.Starred) for a in call.args):
        with suppress(TypeError):
            named = {str(keyword.arg): _value(keyword.value, scope) for keyword in call.keywords}
            bound = signature.bind(None, *(_value(arg, scope) for arg in call.args), **named)
            bound.apply_defaults()
            return dict(list(bound.arguments.items())[1:])
    return dict.fromkeys(list(signature.parameters)[1:], UNKNOWN)


def _value(node: ast.expr, scope: dict[str, Any]) -> Any:
    """The value of an expression that calls nothing, but perhaps asks whether there is a GPU."""
    node = ast.parse(ast.unparse(node), mode="eval").body
    calls = [part for part in ast.walk(node) if isinstance(part, ast.Call)]
    if not all(_is_query(_value(call.func, scope)) for call in calls):
        return UNKNOWN
    if not all(isinstance(part, (*_PLAIN_SYNTAX, ast.Call)) for part in ast.walk(node)):
        return UNKNOWN
    try:
        return eval(compile(ast.Expression(node), "<argument>", "eval"), dict(scope))
    except Exception:  # The names were local to a call that has ended.
        return UNKNOWN


def _is_query(function: Callable[..., Any]) -> bool:
    return function is torch.cuda.is_available or function is torch.cuda.is_bf16_supported


def _agreed(candidates: list[Arguments]) -> Arguments | None:
    if not candidates:
        return None
    first = candidates[0]
    return {name: v if all(other.get(name, v) == v for other in candidates) else UNKNOWN for name, v in first.items()}

"""Turns a magic's expression into a callable and its arguments."""

from __future__ import annotations

import ast
import builtins
import itertools
import linecache
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from ...model.repair import Spelling
from ..internals.ops import OperatorBase, OpOverloadPacket
from ..internals.structures import named_tensors

FILE_PREFIX = "<ampgraph "
_OPERATORS = (torch.library.CustomOpDef, OperatorBase, OpOverloadPacket)
_numbers = itertools.count(1)


@dataclass(slots=True)
class Expression:
    file: str
    fn: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    title: str = ""
    notes: list[str] = field(default_factory=list)
    spelled: list[tuple[Any, Spelling]] = field(default_factory=list)

    def from_its_line(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `fn` from the expression's line, which ops with no line of their own are then given."""
        return eval(compile("run()", self.file, "eval"), {"run": partial(fn, *args, **kwargs)})


def source_file(source: str) -> str:
    """A file name under which tracebacks and captures find this line."""
    file = f"{FILE_PREFIX}{next(_numbers)}>"
    linecache.cache[file] = (len(source), None, [source + "\n"], file)
    return file


def split_expression(source: str, namespace: dict[str, Any]) -> Expression:
    """Arguments are evaluated here, once, so that `model(next(batches))` reruns on the same batch.

    An argument that runs a model or a matrix product is a part of what the user wants to see, and stays in.
    """
    file = source_file(source)
    body = ast.parse(source, file, "eval").body
    splitter = _Splitter(file, namespace)
    spelled = splitter.modules_in(body)
    if isinstance(body, ast.Call) and is_reference(body.func) and splitter.is_plain_call(body):
        fn, args, kwargs = splitter.parts_of(body)
        splitter.note_history("An argument", (args, kwargs), unless=all(map(_is_simple, _arguments(body))))
        callee = ast.unparse(body.func)
        # A repair rebinds a function's name, which must not be one of torch's or of a class.
        own = Spelling(callee) if callee.isidentifier() else _repaired(callee, f"repaired = {callee}")
        return Expression(file, fn, args, kwargs, notes=splitter.notes, spelled=[*spelled, (fn, own)])
    body = splitter.visit(body)
    # As parameters, the names keep today's objects when a later stage is captured.
    names = dict.fromkeys(node.id for node in ast.walk(body) if isinstance(node, ast.Name))
    known = namespace | splitter.hoisted
    values = {name: known[name] for name in names if name in known}
    parameters = ast.arguments([], [ast.arg(name) for name in values], None, [], [], None, [])
    fn = splitter.evaluate(ast.copy_location(ast.Lambda(parameters, body), body))
    defaults = ", ".join(f"{name}={text}" for name, text in splitter.hoisted_code.items())
    spelled.append((fn, _repaired("the expression", f"def repaired({defaults}):\n    return {ast.unparse(body)}")))
    return Expression(file, fn, tuple(values.values()), title=source, notes=splitter.notes, spelled=spelled)


def parts_of_call(
    call: ast.Call, source: str, namespace: dict[str, Any]
) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """Evaluate what a call calls, and all its arguments."""
    return _Splitter(source_file(source), namespace).parts_of(call)


def _repaired(what: str, definition: str) -> Spelling:
    return Spelling("repaired", f"# Call `repaired` in place of {what}.\n{definition}\n")


def is_reference(node: ast.AST) -> bool:
    """`model`, `model.encoder` or `layers[0]`: naming it runs nothing."""
    if isinstance(node, ast.Attribute):
        return is_reference(node.value)
    if isinstance(node, ast.Subscript):
        return is_reference(node.value) and not any(isinstance(part, ast.Call) for part in ast.walk(node.slice))
    return isinstance(node, ast.Name)


def _is_simple(node: ast.AST) -> bool:
    return not any(isinstance(part, (ast.Call, ast.BinOp)) for part in ast.walk(node))


def _arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


class _Splitter(ast.NodeTransformer):
    def __init__(self, file: str, namespace: dict[str, Any]) -> None:
        self._file, self._namespace = file, namespace
        self.hoisted: dict[str, Any] = {}
        self.hoisted_code: dict[str, str] = {}
        self.notes: list[str] = []

    def evaluate(self, node: ast.expr, **extra: Any) -> Any:
        code = compile(ast.fix_missing_locations(ast.Expression(node)), self._file, "eval")
        return eval(code, self._namespace | extra)

    def parts_of(self, call: ast.Call) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        fn = self.evaluate(call.func)
        gather = ast.copy_location(ast.Call(ast.Name("__gather", ast.Load()), call.args, call.keywords), call)
        args, kwargs = self.evaluate(gather, __gather=lambda *args, **kwargs: (args, kwargs))
        return fn, args, kwargs

    def modules_in(self, body: ast.expr) -> list[tuple[Any, Spelling]]:
        """The modules that the expression calls or passes, and those whose methods it calls."""
        found = []
        for call in (node for node in ast.walk(body) if isinstance(node, ast.Call)):
            plain = (argument for argument in _arguments(call) if isinstance(argument, ast.Name))
            for node in filter(is_reference, [call.func, getattr(call.func, "value", call), *plain]):
                with suppress(Exception):  # A comprehension's variable, or a mistake that the run will show.
                    if isinstance(thing := self.evaluate(node), nn.Module):
                        found.append((thing, Spelling(ast.unparse(node))))
        return found

    def is_plain_call(self, call: ast.Call) -> bool:
        """An operator has no names for itself or its operands that the user would know, so it stays an expression."""
        is_operator = isinstance(self.evaluate(call.func), _OPERATORS)
        return not (is_operator or any(map(self._runs_model, _arguments(call))))

    def note_history(self, what: str, value: Any, unless: bool = False) -> None:
        if not unless and any(tensor.grad_fn is not None for _, tensor in named_tensors(value)):
            self.notes.append(
                f"{what} of the call was computed before the capture and outside its autocast region, "
                "so those ops are not shown. To see them, put them in a function."
            )

    def visit_Call(self, node: ast.Call) -> ast.AST:
        node.func = self.visit(node.func)
        node.args = [self._hoist(argument) for argument in node.args]
        for keyword in node.keywords:
            keyword.value = self._hoist(keyword.value)
        return node

    def _hoist(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Starred):
            node.value = self._hoist(node.value)
            return node
        if self._runs_model(node) or not any(isinstance(part, ast.Call) for part in ast.walk(node)):
            return self.visit(node)
        name = f"argument_{len(self.hoisted) + 1}"
        self.hoisted[name], self.hoisted_code[name] = self.evaluate(node), ast.unparse(node)
        self.note_history(f"The argument {ast.unparse(node)}", self.hoisted[name])
        return ast.copy_location(ast.Name(name, ast.Load()), node)

    def _leave_alone(self, node: ast.AST) -> ast.AST:
        """These bind names of their own, or may not run at all."""
        return node

    visit_Lambda = visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = _leave_alone
    visit_IfExp = visit_BoolOp = _leave_alone

    def _runs_model(self, node: ast.AST) -> bool:
        return any(
            isinstance(part, ast.MatMult) or (isinstance(part, ast.Call) and self._is_model(self._target(part)))
            for part in ast.walk(node)
        )

    def _target(self, call: ast.Call) -> Any:
        root = call.func
        while isinstance(root, (ast.Attribute, ast.Subscript)):
            root = root.value
        is_known = isinstance(root, ast.Name) and (root.id in self._namespace or hasattr(builtins, root.id))
        return self.evaluate(call.func) if is_known and is_reference(call.func) else None

    @staticmethod
    def _is_model(target: Any) -> bool:
        owner = getattr(target, "__self__", None)
        if isinstance(owner, type):
            return issubclass(owner, torch.autograd.Function)
        return isinstance(target, nn.Module) or isinstance(owner, nn.Module)

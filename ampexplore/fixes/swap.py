"""Runs edited source without touching its file: live functions get the edited code for a while."""

from __future__ import annotations

import ast
import copy
import gc
import inspect
import linecache
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FunctionType
from typing import Any, NamedTuple
from unittest import mock

import torch

from .source import SourceFile, lines_of

Path = tuple[tuple[str, int], ...]  # From the module down: each name, and how many of that name came before it.


class InPlace(NamedTuple):
    """A file's other `tree`, whose compiled code needs `finish`. Unless it `is_edit`, it only watches expressions."""

    tree: ast.Module
    finish: Callable[[CodeType], CodeType]
    is_edit: bool


# By file. The lines of a loop are in no function that a replay calls, so it takes them from here.
in_place: dict[str, InPlace] = {}


class CannotRun(Exception):
    """The edit changes something that only a new import of the file would run."""


class LiveCode:
    """The functions in this process that were compiled from a file's present text."""

    def __init__(self, source: SourceFile, functions: list[tuple[FunctionType, Path]], is_taped: bool) -> None:
        self._is_taped = is_taped
        self.source, self._functions, self._definitions = source, functions, _definitions(source.tree)

    @classmethod
    def find(cls, source: SourceFile, is_taped: bool) -> LiveCode | None:
        # A notebook compiles each statement by itself, which gives other bytecode for calls of imported names.
        parts = [compiled(ast.Module([statement], []), source.file) for statement in source.tree.body]
        whole = compiled(source.tree, source.file)
        apart = whole.replace(co_consts=tuple(constant for part in parts for constant in part.co_consts))
        paths = {_content(code): path for top in (apart, whole) for path, code in _nested(top)}
        functions = [
            (thing, path)
            for thing in gc.get_objects()
            if type(thing) is FunctionType and thing.__code__.co_filename == source.file
            if (path := paths.get(_content(thing.__code__)))
        ]
        return cls(source, functions, is_taped) if functions or is_taped else None

    def reading(self, text: str) -> LiveCode:
        """The same functions, while they have the code of this edited text."""
        return LiveCode(self.source.with_text(text), self._functions, self._is_taped)

    @contextmanager
    def running(self, module: CodeType, source: InPlace) -> Iterator[None]:
        """Within the block, each function has the code that stands in its place in this module."""
        codes = dict(_nested(module))
        with ExitStack() as stack:
            stack.enter_context(mock.patch.dict(in_place, {self.source.file: source}))
            for function, path in self._functions:
                if path not in codes or codes[path].co_freevars != function.__code__.co_freevars:
                    raise CannotRun
                _set(stack, function, "__code__", codes[path])
            yield

    @contextmanager
    def edited(self, text: str) -> Iterator[None]:
        """Within the block, the file behaves as if it held this text."""
        file = self.source.file
        try:
            tree = ast.parse(text, file)
            pairs = list(zip(self._definitions, _definitions(tree), strict=True))
            for old, new in pairs:
                if old.col_offset and self.source.code(old) not in text:
                    _keep_closure(old, new)
            module = compiled(tree, file)
        except SyntaxError as error:
            raise CannotRun from error
        with ExitStack() as stack:
            stack.enter_context(self.running(module, InPlace(ast.parse(text, file), lambda code: code, True)))
            if file in linecache.cache:
                stack.callback(linecache.cache.__setitem__, file, linecache.cache[file])
            stack.callback(linecache.cache.pop, file, None)
            linecache.cache[file] = (len(text), None, lines_of(text.replace("\r\n", "\n")), file)
            added = _simple_statements(tree) - _simple_statements(self.source.tree)
            for statement in tree.body:
                if isinstance(statement, (ast.Import, ast.Assign)) and _without_lambdas(statement) in added:
                    self._run_at_top(stack, statement)
            for old, new in pairs:
                if list(map(ast.dump, old.decorator_list)) != list(map(ast.dump, new.decorator_list)):
                    self._redecorate(stack, new)
            yield

    def _run_at_top(self, stack: ExitStack, statement: ast.Import | ast.Assign) -> None:
        """A new import, or a new setting of torch's. Other statements at the top of a file cannot be undone."""
        for names in {id(function.__globals__): function.__globals__ for function, _ in self._functions}.values():
            if isinstance(statement, ast.Import):
                for name in {alias.name.partition(".")[0] for alias in statement.names} - names.keys():
                    stack.callback(names.pop, name, None)
                exec(ast.unparse(statement), names)
            elif isinstance(target := statement.targets[0], ast.Attribute) and isinstance(
                statement.value, ast.Constant
            ):
                _set(stack, eval(ast.unparse(target.value), names), target.attr, statement.value.value)
            elif not self._is_taped:
                raise CannotRun

    def _redecorate(self, stack: ExitStack, definition: ast.FunctionDef) -> None:
        """The decorators of a custom Function's method ran when its class was made, so they are applied anew."""
        first_line = min((node.lineno for node in definition.decorator_list), default=definition.lineno)
        for kind in _subclasses(torch.autograd.Function):
            method = inspect.unwrap(getattr(kind, definition.name)) if definition.name in vars(kind) else None
            if method and any(method is f and f.__code__.co_firstlineno == first_line for f, _ in self._functions):
                names = method.__globals__
                try:
                    for decorator in reversed(definition.decorator_list):
                        method = eval(compile(ast.Expression(decorator), self.source.file, "eval"), names)(method)
                except Exception as error:
                    raise CannotRun from error
                _set(stack, kind, definition.name, method)


def compiled(tree: ast.Module, file: str) -> CodeType:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The user has seen them on import.
        return compile(tree, file, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)


def _keep_closure(old: ast.FunctionDef, new: ast.FunctionDef) -> None:
    """A live function cannot lose a variable of its closure, so one that an edit drops is read in dead code."""
    before, after = ({node.id for node in ast.walk(each) if isinstance(node, ast.Name)} for each in (old, new))
    dropped = ast.Tuple([ast.Name(name, ast.Load()) for name in before - after], ast.Load())
    dead = ast.copy_location(ast.If(ast.Constant(False), [ast.Expr(dropped)], []), new.body[-1])
    new.body.append(ast.fix_missing_locations(dead))


def _set(stack: ExitStack, owner: Any, name: str, value: Any) -> None:
    stack.callback(setattr, owner, name, vars(owner)[name] if isinstance(owner, type) else getattr(owner, name))
    setattr(owner, name, value)


def _nested(code: CodeType, path: Path = ()) -> Iterator[tuple[Path, CodeType]]:
    counts: Counter[str] = Counter()
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            here = (*path, (inner.co_name, counts[inner.co_name]))
            counts[inner.co_name] += 1
            yield here, inner
            yield from _nested(inner, here)


def _content(code: CodeType) -> tuple[object, ...]:
    constants = tuple(_content(c) if isinstance(c, CodeType) else repr(c) for c in code.co_consts)
    return code.co_name, tuple(code.co_lines()), code.co_code, code.co_names, code.co_varnames, constants


def _simple_statements(tree: ast.Module) -> set[str]:
    return {_without_lambdas(statement) for statement in tree.body if isinstance(statement, (ast.Import, ast.Assign))}


def _without_lambdas(statement: ast.stmt) -> str:
    """An edit within a lambda takes effect as one within any function does."""
    bare = copy.deepcopy(statement)
    for node in ast.walk(bare):
        if isinstance(node, ast.Lambda):
            node.body = ast.Constant(None)
    return ast.dump(bare)


def _definitions(tree: ast.Module) -> list[ast.FunctionDef]:
    return sorted((node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)), key=lambda node: node.lineno)


def _subclasses(parent: Any) -> set[Any]:
    return {kind for child in parent.__subclasses__() for kind in (child, *_subclasses(child))}

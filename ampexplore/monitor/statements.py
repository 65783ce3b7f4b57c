"""The statements of the user's loop that a tape's calls came from. To try a patch, a replay runs them as edited."""

from __future__ import annotations

import ast
import builtins
import difflib
import linecache
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from ..fixes import swap
from .tape import Statement, Tape

_VALUE = "the statement's value"  # No variable of the user's can have this name.
_MOST_ITEMS = 64
_PURE = frozenset(vars(builtins)[name] for name in "abs float int len max min range sum zip".split())


class Listing:
    """The statements of a file that hold no others, in order, each with the `with` blocks around it."""

    def __init__(self, tree: ast.Module) -> None:
        self.items = list(_simple_statements(tree, ()))

    @cached_property
    def by_line(self) -> dict[int, int]:
        spans = ((index, range(node.lineno, (node.end_lineno or 0) + 1)) for index, (node, _) in enumerate(self.items))
        return {line: index for index, lines in spans for line in lines}

    @cached_property
    def shared_lines(self) -> set[int]:
        """Those with a semicolon. A frame's line does not tell which of their statements is running."""
        lines = Counter(line for node, _ in self.items for line in {node.lineno, node.end_lineno or 0})
        return {line for line, statements in lines.items() if statements > 1}

    @cached_property
    def dumps(self) -> list[str]:
        return [ast.dump(node) for node, _ in self.items]


def _simple_statements(node: ast.AST, around: tuple[ast.With, ...]) -> Iterator[tuple[ast.stmt, tuple[ast.With, ...]]]:
    for child in ast.iter_child_nodes(node):
        if (
            isinstance(child, ast.stmt)
            and not hasattr(child, "body")
            and not isinstance(child, (ast.Import, ast.Match))
        ):
            yield child, around
        elif not isinstance(child, ast.expr):
            yield from _simple_statements(child, (*around, child) if isinstance(child, ast.With) else around)


class Statements:
    """Tells which statement a frame is running, and notes the variables that it reads."""

    def __init__(self) -> None:
        self._listings: dict[str, Listing | None] = {}
        self._latest: dict[int, tuple[CodeType, int, Statement]] = {}

    def forget_frames(self) -> None:
        self._latest.clear()

    def running_in(self, frame: FrameType, tape: Tape) -> Statement | None:
        file = frame.f_code.co_filename
        if file not in self._listings:
            self._listings[file] = _listing_of(file)
        if (listing := self._listings[file]) is None or (index := listing.by_line.get(frame.f_lineno)) is None:
            return None
        tape.listings[file] = listing
        code, offset, statement = self._latest.get(id(frame), (None, 0, None))
        if not (statement and code is frame.f_code and statement.index == index and offset < frame.f_lasti):
            names = {node.id for node in ast.walk(listing.items[index][0]) if isinstance(node, ast.Name)}
            own, everywhere = frame.f_locals, frame.f_globals
            found = {name: own.get(name, everywhere.get(name)) for name in names if name in own or name in everywhere}
            statement = Statement(file, index, {name: _kept(thing, tape) for name, thing in found.items()}, everywhere)
            statement.is_plain = frame.f_lineno not in listing.shared_lines
        self._latest[id(frame)] = frame.f_code, frame.f_lasti, statement
        return statement


def _listing_of(file: str) -> Listing | None:
    try:
        return Listing(ast.parse("".join(linecache.getlines(file))))
    except (SyntaxError, ValueError):
        return None


def _kept(thing: Any, tape: Tape) -> Any:
    """A variable that is about to be assigned still holds a tensor of the step before, which is of no use."""
    if isinstance(thing, torch.Tensor):
        return tape.slot_of(thing) or (thing if thing.grad_fn is None else None)
    is_small = isinstance(thing, (Mapping, list, tuple)) and len(thing) <= _MOST_ITEMS
    return tape.template(thing, objects=0, meets=False) if is_small else thing


class Edits:
    """How the statements of one file differ while a patch is being tried, or its expressions are being watched."""

    def __init__(self, file: str, listing: Listing, taped: list[Statement]) -> None:
        self._file, self._old, self._taped = file, listing, taped
        self._added: dict[int, Callable[[], Any]] = {}  # By the statement that they come before.
        self._running: int | None = None
        self._variables: dict[str, Any] = {}  # An edit may read a name that only an earlier statement has read.
        self._new_names: dict[str, Any] = {}  # Those that only the edited statements set.
        tree, self._finish, self._is_edit = swap.in_place[file]
        self._new = Listing(tree)
        self._twins = dict(enumerate([index] for index in range(len(listing.items))))
        if len(self._new.items) != len(listing.items):
            self._align({statement.index for statement in taped}, tree)

    def runner(self, statement: Statement, variables: dict[str, Any]) -> Callable[[], Any] | None:
        """None where the tape's own calls will do."""
        self._variables |= variables
        old, old_around = self._old.items[statement.index]
        twins = [self._new.items[index] for index in self._twins[statement.index]]
        is_same = [(ast.dump(node), len(around)) for node, around in twins] == [(ast.dump(old), len(old_around))]
        if is_same or not twins:  # What an edit takes out is dead code, so it may as well run.
            return None
        # A global tensor is that of the recorded run, or of a later step.
        lasting = {name: thing for name, thing in statement.globals.items() if not isinstance(thing, torch.Tensor)}
        names = {"torch": torch} | lasting | self._variables | self._new_names
        if not (statement.is_plain and (_has_value(old) or _only_writes(old, names)) and _only_computes(old, names)):
            if self._is_edit:
                raise RuntimeError("A replay cannot run this statement of the loop as it has been edited.")
            return None
        body = [part for node, around in twins for part in _within(_keeping_value(node), around[len(old_around) :])]
        code = self._finish(swap.compiled(ast.fix_missing_locations(ast.Module(body, [])), self._file))

        assigned = set().union(*(_assigned(node) for node, _ in twins)) - _assigned(old)

        def run() -> Any:
            exec(code, names)
            self._new_names |= {name: names[name] for name in assigned}
            return names.get(_VALUE)

        return run

    def reach(self, line: int) -> None:
        """The replay has come to a call from this line. Run what the edit has put before its statement."""
        if (index := self._old.by_line.get(line)) != self._running:
            self._running = index
            if index in self._added:
                self._added[index]()

    def _call_of_scaler(self, node: ast.stmt) -> Callable[[], Any] | None:
        """As `scaler.unscale_(optimizer)`, with names that another statement of the step has read."""
        names = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
        found = next((statement.variables for statement in self._taped if names <= statement.variables.keys()), None)
        method = getattr(node.value, "func", None) if isinstance(node, ast.Expr) else None
        if found is None or not isinstance(method, ast.Attribute) or not hasattr(torch.amp.GradScaler, method.attr):
            return None
        return partial(exec, self._finish(swap.compiled(ast.Module([node], []), self._file)), dict(found))

    def _align(self, taped: set[int], tree: ast.Module) -> None:
        matcher = difflib.SequenceMatcher(None, self._old.dumps, self._new.dumps, autojunk=False)
        for _, start, end, new_start, new_end in matcher.get_opcodes():
            while end - start > new_end - new_start and _is_dead(self._old.items[start][0], tree):
                self._twins[start], start = [], start + 1
            if end - start == new_end - new_start:
                self._twins |= {start + step: [new_start + step] for step in range(end - start)}
            elif 0 < end - start < new_end - new_start:  # The first has been split, to name a part of it.
                split = new_end - (end - start - 1)
                self._twins[start] = list(range(new_start, split))
                self._twins |= {start + 1 + step: [split + step] for step in range(end - start - 1)}
            elif (end - start, new_end - new_start) == (0, 1) and (
                added := self._call_of_scaler(self._new.items[new_start][0])
            ):
                self._added[start] = added
            elif not taped.isdisjoint(range(start - 1, end + 1)):
                raise RuntimeError("A replay cannot add a statement to the loop, or take one out.")


def _assigned(node: ast.stmt) -> set[str]:
    targets = getattr(node, "targets", [])
    return {target.id for target in targets if isinstance(target, ast.Name)}


def _is_dead(node: ast.stmt, tree: ast.Module) -> bool:
    """It only sets a name that the edited file does not have."""
    target = node.targets[0] if isinstance(node, ast.Assign) and len(node.targets) == 1 else None
    return isinstance(target, ast.Name) and all(getattr(other, "id", None) != target.id for other in ast.walk(tree))


def _has_value(node: ast.stmt) -> bool:
    """It only names or returns a value, which is that of its last call."""
    targets = getattr(node, "targets", None) or [getattr(node, "target", ast.Name(""))]
    is_named = all(isinstance(n, (ast.Name, ast.Tuple, ast.Store)) for t in targets for n in ast.walk(t) if n is not t)
    is_named &= all(isinstance(target, (ast.Name, ast.Tuple)) for target in targets)
    is_computed = isinstance(getattr(node, "value", None), (ast.Call, ast.BinOp, ast.UnaryOp))
    return is_named and (
        isinstance(node, ast.AugAssign) or (isinstance(node, (ast.Assign, ast.Return)) and is_computed)
    )


def _only_writes(node: ast.stmt, names: dict[str, Any]) -> bool:
    """As `out[i] = x`, `out[i] += x` and `out.index_add_(0, i, x)` do, where `out` is a tensor."""
    target: ast.AST | None = None
    if isinstance(node, (ast.Assign, ast.AugAssign)):
        first, *others = getattr(node, "targets", None) or [node.target]  # type: ignore[union-attr]
        target = first.value if isinstance(first, ast.Subscript) and not others else None
    elif isinstance(node, ast.Expr) and isinstance(method := getattr(node.value, "func", None), ast.Attribute):
        target = method.value if method.attr.endswith("_") else None
    return isinstance(target, ast.Name) and isinstance(names.get(target.id), torch.Tensor)


def _only_computes(node: ast.stmt, names: dict[str, Any]) -> bool:
    """Any other function that it calls might draw a batch or write a log once more."""
    for callee in (call.func for call in ast.walk(node) if isinstance(call, ast.Call)):
        if all(isinstance(part, (ast.Name, ast.Attribute, ast.Load)) for part in ast.walk(callee)):
            try:
                function = eval(ast.unparse(callee), names)
            except Exception:
                return False
            is_torchs = str(getattr(function, "__module__", "")).partition(".")[0] in ("torch", "math")
            is_method = isinstance(getattr(function, "__self__", None), torch.Tensor)
            if not (is_torchs or is_method or isinstance(function, nn.Module) or any(function is f for f in _PURE)):
                return False
        elif not (isinstance(callee, ast.Attribute) and hasattr(torch.Tensor, callee.attr)):
            return False
    return True


def _keeping_value(node: ast.stmt) -> list[ast.stmt]:
    kept = ast.Name(_VALUE, ast.Store())
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        return [node, ast.copy_location(ast.Assign([kept], ast.Name(node.target.id, ast.Load())), node)]
    if isinstance(node, (ast.Assign, ast.Return, ast.Expr)) and node.value:
        return [ast.copy_location(ast.Assign([kept, *getattr(node, "targets", [])], node.value), node)]
    return [node]


def _within(body: list[ast.stmt], around: tuple[ast.With, ...]) -> list[ast.stmt]:
    for block in reversed(around):
        body = [ast.copy_location(ast.With(block.items, body), block)]
    return body

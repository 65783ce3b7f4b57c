"""Reads one file with what the probe saw in it, and makes small edits in its own style."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator
from typing import Any

from ..model.dtypes import HALVES, bits, is_float
from .probe import Seen
from .source import Edit, Located, SourceFile, last_line

_POSTFIXABLE = (ast.Name, ast.Attribute, ast.Subscript, ast.Call)
Assignment = ast.Assign | ast.AnnAssign
SIMPLE_STATEMENTS = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Return, ast.Expr)


class CannotEdit(Exception):
    """The code is not laid out as this edit needs."""


class Editor:
    def __init__(self, source: SourceFile, seen: dict[ast.AST, Seen]) -> None:
        self.source, self.code, self._seen = source, source.code, seen
        self._imports = dict(_imports(source.tree))

    # What ran.

    def ran(self, node: ast.AST) -> bool:
        return node in self._seen

    def dtypes(self, node: ast.AST) -> set[str | None]:
        return self._seen[node].dtypes if node in self._seen else set()

    def dtype(self, node: ast.AST) -> str:
        """Of several, the narrowest."""
        return min(filter(None, self.dtypes(node)), key=bits, default="float32")

    def values(self, node: ast.AST) -> list[Any]:
        return list(self._seen[node].values.values()) if node in self._seen else []

    def calls(self, node: ast.AST) -> set[str]:
        return self._seen[node].calls if node in self._seen else set()

    def is_tensor(self, node: ast.AST) -> bool:
        return bool(dtypes := self.dtypes(node)) and None not in dtypes

    def is_float(self, node: ast.AST) -> bool:
        return self.is_tensor(node) and all(is_float(dtype or "") for dtype in self.dtypes(node))

    def is_half(self, node: ast.AST) -> bool:
        return self.is_float(node) and not self.dtypes(node).isdisjoint(HALVES)

    def number(self, node: ast.AST) -> float | None:
        values = self.values(node)
        is_constant = values and all(type(value) in (int, float) and value == values[0] for value in values)
        return values[0] if is_constant and self.dtypes(node) == {None} else None

    # Where things are.

    def statement(self, line: int) -> ast.stmt:
        """The innermost statement that has this line."""
        found = [n for n in ast.walk(self.source.tree) if isinstance(n, ast.stmt) and n.lineno <= line <= last_line(n)]
        if not found:
            raise CannotEdit
        return next((n for n in reversed(found) if any(map(self.ran, parts(n)))), found[-1])

    def callers(self, line: int, name: str) -> list[ast.expr]:
        """The expressions on a line that called a torch function, the outer ones first."""
        found = (node for node, seen in self._seen.items() if name in seen.calls and isinstance(node, ast.expr))
        here = (node for node in found if node in self.source and node.lineno <= line <= last_line(node))
        return sorted(here, key=lambda node: (self.source.start(node), -self.source.end(node)))

    def scope(self, node: ast.AST) -> ast.AST:
        return next(self.source.around(node, ast.FunctionDef, ast.Lambda), self.source.tree)

    def block(self, statement: ast.stmt) -> list[ast.stmt]:
        fields = ast.iter_fields(self.source.parent(statement) or self.source.tree)
        return next(value for _, value in fields if isinstance(value, list) and statement in value)

    def mentions(self, name: str, within: ast.AST, kind: type[ast.expr_context]) -> list[ast.Name]:
        found = (n for n in ast.walk(within) if isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, kind))
        return sorted(found, key=self.source.start)

    def definition(self, name: ast.Name) -> Assignment | None:
        """The last `name = ...` that ran above a use of the name, if nothing but `+=` and its kin sets it between."""
        use = next(self.source.around(name, ast.stmt))
        for store in reversed(self.mentions(name.id, self.scope(name), ast.Store)):
            setter = self.source.parent(store)
            if store.lineno < use.lineno and not isinstance(setter, ast.AugAssign):
                if not isinstance(setter, Assignment) or len(getattr(setter, "targets", ())) > 1:
                    return None
                if setter.value and self.ran(setter.value):
                    return setter
        return None

    def tensors(self, within: ast.AST) -> list[ast.expr]:
        """The names such as `x` and `self.w` in some code that held tensors, and can be read again beside it."""
        bound = {n.id for part in parts(within) if isinstance(part, ast.comprehension) for n in _names(part.target)}
        choices = (part for part in parts(within) if isinstance(part, (ast.IfExp, ast.BoolOp)))
        guarded = {part for choice in choices for part in parts(choice)}  # On another path, these may be None.
        found = [
            node
            for node in parts(within)
            if isinstance(node, ast.expr) and is_reference(node) and self.is_tensor(node)
            if not (isinstance(node, ast.Attribute) and self.is_tensor(node.value))
            if bound.isdisjoint(name.id for name in _names(node)) and node not in guarded
        ]
        return sorted(found, key=lambda node: (not isinstance(node, ast.Name), self.source.start(node)))

    def device_at(self, statement: ast.stmt) -> str | None:
        """As "x.device.type", from a tensor that the code reads here and has not set within the statement."""
        inner = [node for node in ast.walk(statement) if isinstance(node, ast.stmt) and node is not statement]
        unset = {name.id for node in inner for name in _names(node) if isinstance(name.ctx, ast.Store)}
        if function := next(self.source.around(statement, ast.FunctionDef), None):
            unset -= {argument.arg for argument in function.args.args}
        for node in (statement, *inner):
            for tensor in self.tensors(node):
                if unset.isdisjoint(name.id for name in _names(tensor)):
                    return f"{self.code(tensor)}.device.type"
        return None

    # The file's own spelling.

    def spelled(self, name: str) -> str:
        """A dotted name, as short as the file's imports let it be: "F.linear" for "torch.nn.functional.linear"."""
        known = [full for full in self._imports if f"{name}.".startswith(f"{full}.")]
        return self._imports[best] + name[len(best) :] if (best := max(known, key=len, default="")) else name

    def quoted(self, text: str) -> str:
        plain = re.sub(r'"""|#.*', "", self.source.text)
        return f"'{text}'" if plain.count("'") > plain.count('"') else f'"{text}"'

    def fresh_name(self, name: str, near: ast.AST) -> str:
        taken = {getattr(node, "id", None) or getattr(node, "arg", None) for node in ast.walk(self.scope(near))}
        return next(new for new in (name, *(f"{name}_{n}" for n in range(2, len(taken) + 3))) if new not in taken)

    def operand(self, node: ast.expr) -> str:
        """Its code, in parentheses if an operator or a dot beside it would bind more tightly."""
        return self.code(node) if isinstance(node, (*_POSTFIXABLE, ast.Constant)) else f"({self.code(node)})"

    def is_in_parentheses(self, node: ast.expr) -> bool:
        text, start, end = self.source.text, self.source.start(node), self.source.end(node)
        return text[start - 1] + text[end : end + 1] == "()" and not isinstance(self.source.parent(node), ast.Call)

    def written_arguments(self, call: ast.Call) -> list[str]:
        return [*map(self.code, call.args), *map(self.code, call.keywords)]

    def missing_import(self, edits: Iterable[Edit]) -> list[Edit]:
        """`import torch`, if the edits need it. Cells and inner scopes may have the name from elsewhere."""
        needs = any(re.search(r"(?<![\w.])torch\.", edit.text) for edit in edits if edit.file == self.source.file)
        if not needs or "torch" in self._imports or self.mentions("torch", self.source.tree, ast.Load):
            return []
        tops = [node for node in self.source.tree.body if isinstance(node, (ast.Import, ast.ImportFrom))]
        first = next((node for node in tops if "torch" in self.code(node)), None)
        return [self.line_before(first, "import torch")] if first else []

    # Edits.

    def span(self, start: int, end: int, text: str) -> Edit:
        return Edit(self.source.file, start, end, text)

    def replaced(self, node: Located, text: str) -> Edit:
        return self.span(self.source.start(node), self.source.end(node), text)

    def suffixed(self, node: ast.expr, suffix: str) -> list[Edit]:
        start, end = self.source.start(node), self.source.end(node)
        if isinstance(node, _POSTFIXABLE):
            return [self.span(end, end, suffix)]
        if self.is_in_parentheses(node):
            return [self.span(end + 1, end + 1, suffix)]
        return [self.span(start, start, "("), self.span(end, end, f"){suffix}")]

    def with_keyword(self, call: ast.Call, name: str, value: str) -> Edit:
        if given := keyword(call, name):
            return self.replaced(given.value, value)
        close = self.source.end(call) - 1
        written = self.source.text[:close].rstrip()
        if "#" in written.rpartition("\n")[2]:
            raise CannotEdit
        gap = {"(": "", ",": " "}.get(written[-1], ", ")
        return self.span(len(written), len(written), f"{gap}{name}={value}{',' if written[-1] == ',' else ''}")

    def indent(self, statement: ast.stmt) -> str:
        """The blanks before a statement, which must have its lines to itself."""
        source = self.source
        before = source.text[source.line_start(statement.lineno) : source.start(statement)]
        after = source.text[source.end(statement) : source.line_start(last_line(statement) + 1)].strip()
        if before.strip() or (after and not after.startswith("#")):
            raise CannotEdit
        return before

    def line_before(self, statement: ast.stmt, text: str) -> Edit:
        start = self.source.line_start(statement.lineno)
        return self.span(start, start, f"{self.indent(statement)}{text}\n")

    def line_after(self, statement: ast.stmt, text: str, indent: str | None = None) -> Edit:
        line = last_line(statement)
        end = self.source.line_start(line) + len(self.source.lines[line - 1].rstrip("\r\n"))
        return self.span(end, end, f"\n{self.indent(statement) if indent is None else indent}{text}")

    def removed(self, statement: ast.stmt) -> Edit:
        self.indent(statement)
        if len(self.block(statement)) == 1:
            raise CannotEdit
        return self.span(self.source.line_start(statement.lineno), self.source.line_start(last_line(statement) + 1), "")

    def reindented(self, first: ast.stmt, last: ast.stmt, indent: str) -> list[Edit]:
        old, edits = self.indent(first), []
        for statement in self.block(first):
            strings = (n for n in ast.walk(statement) if isinstance(n, (ast.Constant, ast.JoinedStr)))
            if first.lineno <= statement.lineno <= last.lineno and any(last_line(n) > n.lineno for n in strings):
                raise CannotEdit
        for number in range(first.lineno, last_line(last) + 1):
            if (line := self.source.lines[number - 1]).strip() and line.startswith(old):
                start = self.source.line_start(number)
                edits.append(self.span(start, start + len(old), indent))
        return edits

    def without_autocast(self, first: ast.stmt, last: ast.stmt, device: str) -> list[Edit]:
        """Put some statements of one block in a region that turns autocast off."""
        outer = next(self.source.around(first, ast.stmt), None)
        step = self.indent(first)[outer.col_offset :] if outer else "    "
        header = (
            f"with {self.spelled('torch.autocast')}({self.device_at(first) or self.quoted(device)}, enabled=False):"
        )
        return [self.line_before(first, header), *self.reindented(first, last, self.indent(first) + step)]


def parts(node: ast.AST) -> Iterator[ast.AST]:
    """A node and all within it, without the statements that it holds."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt):
            yield from parts(child)


def is_reference(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) or (isinstance(node, ast.Attribute) and is_reference(node.value))


def called(node: ast.AST) -> str:
    """ "log" for `torch.log(x)` and for `x.log()`."""
    func = node.func if isinstance(node, ast.Call) else None
    return func.attr if isinstance(func, ast.Attribute) else func.id if isinstance(func, ast.Name) else ""


def keyword(call: ast.Call, name: str) -> ast.keyword | None:
    return next((given for given in call.keywords if given.arg == name), None)


def arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(given.value for given in call.keywords)]


def _names(node: ast.AST) -> Iterator[ast.Name]:
    return (part for part in ast.walk(node) if isinstance(part, ast.Name))


def _imports(tree: ast.Module) -> Iterator[tuple[str, str]]:
    """Each dotted name that the file imports at its top, with what the file calls it."""
    for statement in tree.body:
        for alias in statement.names if isinstance(statement, (ast.Import, ast.ImportFrom)) else ():
            if isinstance(statement, ast.ImportFrom):
                yield f"{'.' * statement.level}{statement.module}.{alias.name}", alias.asname or alias.name
            elif alias.asname:
                yield alias.name, alias.asname
            else:
                yield (package := alias.name.partition(".")[0]), package

"""Tells from the source what a name may hold in another configuration, or after a branch that did not run."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from .editor import Assignment, Editor, called, is_reference

Binding = ast.expr | ast.arg | None  # None where the source does not show the value.

_MOVES_A_MODULE = frozenset("half bfloat16 float to cuda cpu eval train requires_grad_".split())
_GIVES_A_NUMBER = frozenset("len int float size numel dim item".split())
_BEYOND_FLOAT32 = ("fft", "complex", "polar", "stft", "cfloat", "cdouble", "double", "float64")


def bindings(editor: Editor, reference: ast.expr) -> list[Binding]:
    """All that the file gives to a name such as `x` or `self.x`, on any path."""
    tree = editor.source.tree
    if isinstance(reference, ast.Attribute):
        stores = [n for n in ast.walk(tree) if isinstance(n, ast.Attribute) and n.attr == reference.attr]
        of_classes = [
            name
            for name in editor.mentions(reference.attr, tree, ast.Store)
            if isinstance(next(editor.source.around(name, ast.ClassDef, ast.FunctionDef), None), ast.ClassDef)
        ]
        targets: list[ast.expr] = [*(node for node in stores if isinstance(node.ctx, ast.Store)), *of_classes]
        return [_value_of(editor, target) for target in targets] or [None]
    if isinstance(reference, ast.Name):
        for scope in (*editor.source.around(reference, ast.FunctionDef, ast.Lambda), tree):
            given = [node for node in ast.walk(scope) if isinstance(node, ast.arg) and node.arg == reference.id]
            found: list[Binding] = [node for node in given if editor.scope(node) is scope]
            found += [_value_of(editor, name) for name in _stores(editor, reference.id, scope)]
            if found:
                return found
    return [None]


def _stores(editor: Editor, name: str, scope: ast.AST) -> Iterator[ast.Name]:
    for store in editor.mentions(name, scope, ast.Store):
        declared = (n for n in ast.walk(editor.scope(store)) if isinstance(n, (ast.Global, ast.Nonlocal)))
        if editor.scope(store) is scope or any(name in node.names for node in declared):
            yield store


def _value_of(editor: Editor, target: ast.expr) -> ast.expr | None:
    parent = editor.source.parent(target)
    if isinstance(parent, ast.Tuple) and isinstance(outer := editor.source.parent(parent), ast.Assign):
        values = outer.value.elts if isinstance(outer.value, ast.Tuple) else []
        return values[parent.elts.index(target)] if len(values) == len(parent.elts) else None
    return parent.value if isinstance(parent, Assignment) else None


def constructions(editor: Editor, reference: ast.expr, kind: type) -> list[ast.Call]:
    """The calls that make a module. There are none unless it is of this class in every configuration."""
    calls = []
    for value in bindings(editor, reference):
        while isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute):
            if called(value) not in _MOVES_A_MODULE:
                break
            value = value.func.value
        if not (isinstance(value, ast.Call) and called(value) == kind.__name__):
            return []
        calls.append(value)
    return calls


def is_fixed_number(editor: Editor, node: Binding, depth: int = 4) -> bool:
    """Whether it is one and the same number on every path."""
    if isinstance(node, ast.expr) and is_reference(node):
        values = bindings(editor, node)
        return depth > 0 and len(values) == 1 and is_fixed_number(editor, values[0], depth - 1)
    if isinstance(node, (ast.BinOp, ast.UnaryOp)):
        return all(is_fixed_number(editor, operand, depth) for operand in _operands(node))
    if isinstance(node, ast.Attribute) and called(node.value) == "finfo":
        return True
    return isinstance(node, ast.Constant) and type(node.value) in (int, float)


def is_number(editor: Editor, node: Binding, depth: int = 4) -> bool:
    """Whether it is a Python number, and no tensor, on every path."""
    if isinstance(node, ast.arg):
        return getattr(node.annotation, "id", "") in ("int", "float")
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        is_of_math = editor.code(node.func.value) == editor.spelled("math")
        return is_of_math or called(node) in _GIVES_A_NUMBER - {"int", "float"}
    if isinstance(node, ast.Call):
        return called(node) in _GIVES_A_NUMBER or editor.code(node.func) == editor.spelled("math.sqrt")
    if isinstance(node, ast.Subscript):
        return getattr(node.value, "attr", "") == "shape"
    if isinstance(node, ast.expr) and is_reference(node):
        return depth > 0 and all(is_number(editor, value, depth - 1) for value in bindings(editor, node))
    if isinstance(node, (ast.BinOp, ast.UnaryOp, ast.IfExp)):
        return all(is_number(editor, operand, depth) for operand in _operands(node))
    return is_fixed_number(editor, node)


def _operands(node: ast.BinOp | ast.UnaryOp | ast.IfExp) -> list[ast.expr]:
    if isinstance(node, ast.IfExp):
        return [node.body, node.orelse]
    return [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]


def untaken_sources(editor: Editor, node: ast.expr) -> list[ast.expr]:
    """The expressions of its function that did not run, and that a value may be computed from."""
    found, queue, scope = [], [node], editor.scope(node)
    for expression in queue:
        for name in (part for part in ast.walk(expression) if isinstance(part, ast.Name)):
            loops = set(editor.source.around(name, ast.For, ast.While))
            for store in _stores(editor, name.id, scope):
                if store.lineno >= name.lineno and loops.isdisjoint(editor.source.around(store, ast.For, ast.While)):
                    continue
                for value in _alternatives(_value_of(editor, store)):
                    if value not in queue:
                        queue.append(value)
                        found += [] if any(map(editor.ran, ast.walk(value))) else [value]
    return found


def _alternatives(value: ast.expr | None) -> list[ast.expr]:
    if isinstance(value, ast.IfExp):
        return [*_alternatives(value.body), *_alternatives(value.orelse)]
    return [value] if value else []


def may_be_no_tensor(editor: Editor, node: ast.expr) -> bool:
    """Whether another path gives this name a number, or None where that is a valid argument."""
    if not isinstance(node, ast.Name):
        return False
    parent = editor.source.parent(node)
    takes_none = isinstance(parent, ast.keyword) or (isinstance(parent, ast.Call) and node in parent.args[2:])
    values = [v for bound in bindings(editor, node) if isinstance(bound, ast.expr) for v in _alternatives(bound)]
    has_none = any(isinstance(value, ast.Constant) and value.value is None for value in values)
    return (takes_none and has_none) or any(not editor.ran(value) and is_number(editor, value) for value in values)


def may_exceed_float32(sources: list[ast.expr]) -> bool:
    """Whether some code makes complex or float64 values, of which `.float()` would drop a part."""
    for node in (node for source in sources for node in ast.walk(source)):
        name = getattr(node, "attr", None) or getattr(node, "id", "")
        if isinstance(getattr(node, "value", None), complex) or any(word in name for word in _BEYOND_FLOAT32):
            return True
    return False

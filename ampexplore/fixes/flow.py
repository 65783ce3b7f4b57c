"""Tells from the source alone whether a name still holds what an assignment gave it, on every path.

The captured run took one path. A branch that it did not take may set the name, or write to its tensor.
"""

from __future__ import annotations

import ast

import torch

from .editor import SIMPLE_STATEMENTS, Assignment, Editor, called, keyword

_LATER = (ast.Lambda, ast.GeneratorExp, ast.ListComp, ast.SetComp, ast.DictComp)
_WITH_EFFECTS = (ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await, *_LATER)
_TORCHS = ("torch", "torch.nn.functional")


def sure_definition(editor: Editor, use: ast.Name) -> Assignment | None:
    """The assignment whose value the name has here, if nothing can change that value or its operands on the way."""
    definition = editor.definition(use)
    if definition is None or definition.value is None or any(editor.source.around(use, *_LATER)):
        return None
    statement = next(editor.source.around(use, ast.stmt))
    sequence = _in_sequence(editor, definition)
    if not isinstance(statement, SIMPLE_STATEMENTS) or statement not in sequence:
        return None
    involved = {node.id for node in ast.walk(definition) if isinstance(node, ast.Name)}
    between = sequence[sequence.index(definition) + 1 : sequence.index(statement)]
    if not all(_only_names_other_values(editor, other, involved) for other in between):
        return None
    comes_after = set(editor.source.around(use, ast.Call))
    if not all(_is_pure(editor, node) for node in ast.walk(statement) if node not in comes_after):
        return None
    return definition


def is_read_elsewhere(editor: Editor, definition: Assignment, uses: list[ast.Name]) -> bool:
    """Whether any other code may need the assignment. `p *= 2` and `del p` do."""
    name, scope = uses[0].id, editor.scope(definition)
    own = {*uses, *(node for node in ast.walk(definition) if isinstance(getattr(node, "ctx", None), ast.Store))}
    for node in ast.walk(scope):
        if isinstance(node, (ast.Global, ast.Nonlocal)) and name in node.names:
            return True
        if isinstance(node, ast.Name) and node.id == name and node not in own:
            return True
    return False


def is_written_later(editor: Editor, operand: ast.expr) -> bool:
    """Whether any later line of its function writes to it in place."""
    code, start = editor.code(operand), editor.source.end(operand)
    for node in ast.walk(editor.scope(operand)):
        target = _written_by(node)
        while isinstance(target, ast.Subscript):
            target = target.value
        if target and editor.source.start(target) > start and editor.code(target) == code:
            return True
    return False


def _written_by(node: ast.AST) -> ast.expr | None:
    if isinstance(node, ast.AugAssign):
        return node.target
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
        return node.value
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and called(node).endswith("_"):
        return node.func.value
    return None


def _in_sequence(editor: Editor, statement: ast.stmt) -> list[ast.stmt]:
    """The statements that run one after another with this one. An autocast region makes no other path."""
    while _is_region(outer := editor.source.parent(statement)):
        assert isinstance(outer, ast.With)
        statement = outer
    return _flattened(editor.block(statement))


def _flattened(block: list[ast.stmt]) -> list[ast.stmt]:
    found: list[ast.stmt] = []
    for statement in block:
        found += (
            _flattened(statement.body) if isinstance(statement, ast.With) and _is_region(statement) else [statement]
        )
    return found


def _is_region(node: ast.AST | None) -> bool:
    if not isinstance(node, ast.With):
        return False
    return all(called(item.context_expr) == "autocast" and not item.optional_vars for item in node.items)


def _only_names_other_values(editor: Editor, statement: ast.stmt, involved: set[str]) -> bool:
    for node in ast.walk(statement):
        if isinstance(node, ast.stmt) and not isinstance(node, (ast.Assign, ast.AnnAssign, ast.If, ast.Pass)):
            return False
        is_target = isinstance(getattr(node, "ctx", None), ast.Store) and not isinstance(node, ast.Tuple)
        if is_target and (not isinstance(node, ast.Name) or node.id in involved):
            return False
        if not _is_pure(editor, node):
            return False
    return True


def _is_pure(editor: Editor, node: ast.AST) -> bool:
    """Of the node itself, without its operands. Any function but torch's may write to a tensor by another name."""
    if not isinstance(node, ast.Call):
        return not isinstance(node, _WITH_EFFECTS)
    name = called(node)
    may_write = keyword(node, "out") or keyword(node, "inplace") or any(given.arg is None for given in node.keywords)
    if may_write or name.endswith("_") or any(getattr(given, "value", None) is True for given in node.args):
        return False
    if isinstance(node.func, ast.Name):
        return name == "len"
    if not isinstance(node.func, ast.Attribute):
        return False
    if editor.is_tensor(node.func.value):
        return hasattr(torch.Tensor, name) and name != "backward"
    return editor.code(node.func.value) in map(editor.spelled, _TORCHS)

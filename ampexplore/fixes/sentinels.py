"""Tells from the source whether the size of a mask's constant can matter to the code that follows.

It does if the code compares with it, scales it or hands it on. Then no other constant may take its place.
"""

from __future__ import annotations

import ast

from ..model.op_names import CAST_CALLS, RESHAPING_CALLS, TRIANGLES
from .editor import Assignment, Editor, called, keyword, parts

# What these give is the same for any constant that is far enough from the data.
_ABSORBING = frozenset("softmax log_softmax sigmoid exp argmax argmin scaled_dot_product_attention".split())
# The calls that leave a constant as it is. Arithmetic is not among them, since it may scale the constant.
_FILLING = frozenset("masked_fill where full full_like new_full tensor".split())
_CARRYING = _FILLING | TRIANGLES | CAST_CALLS | RESHAPING_CALLS
_METADATA = frozenset("shape size dtype device dim ndim".split())


def only_masks(editor: Editor, constant: ast.expr) -> bool:
    """Whether every path takes a constant, unscaled, to a softmax or its kin."""
    parent = editor.source.parent(constant)
    makes_mask = isinstance(parent, ast.BinOp) and isinstance(parent.op, ast.Mult)
    return _is_absorbed(editor, parent if makes_mask and parent else constant, set())


def absorbs(statement: ast.stmt) -> bool:
    return any(called(node) in _ABSORBING for node in parts(statement))


def _is_absorbed(editor: Editor, node: ast.AST, seen: set[ast.AST]) -> bool:
    if node in seen:
        return True
    seen.add(node)
    parent = editor.source.parent(node)
    if isinstance(parent, ast.Attribute) and parent.attr in _METADATA:
        return True
    if isinstance(parent, (ast.Attribute, ast.keyword)):
        parent = editor.source.parent(parent)
    if isinstance(parent, ast.Call):
        name = called(parent)
        if name.endswith("_") and name[:-1] in ("masked_fill", "fill") and isinstance(parent.func, ast.Attribute):
            is_dropped = isinstance(editor.source.parent(parent), ast.Expr)
            is_written = node is parent.func.value or _reads_absorb(editor, parent.func.value, seen)
            return is_written and (is_dropped or _is_absorbed(editor, parent, seen))
        is_bias = name in ("addmm", "baddbmm") and parent.args[:1] == [node] and not keyword(parent, "beta")
        return name in _ABSORBING or ((name in _CARRYING or is_bias) and _is_absorbed(editor, parent, seen))
    is_sum = isinstance(getattr(parent, "op", None), ast.Add)
    if isinstance(parent, (ast.IfExp, ast.Subscript)) or (isinstance(parent, ast.BinOp) and is_sum):
        return _is_absorbed(editor, parent, seen)
    if isinstance(parent, Assignment) or (isinstance(parent, ast.AugAssign) and is_sum):
        targets = parent.targets if isinstance(parent, ast.Assign) else [parent.target]
        return all(_reads_absorb(editor, target, seen) for target in targets)
    return False


def _reads_absorb(editor: Editor, target: ast.expr, seen: set[ast.AST]) -> bool:
    """Of the reads of what a statement writes, up to where its block gives the name to something else."""
    while isinstance(target, ast.Subscript):
        target = target.value
    if not isinstance(target, ast.Name):
        return False
    source, scope = editor.source, editor.scope(target)
    statement = next(source.around(target, ast.stmt))
    start, end = source.end(statement), len(source.text)
    for later in editor.block(statement):
        names = [getattr(name, "id", "") for name in later.targets] if isinstance(later, ast.Assign) else []
        if source.start(later) >= start and target.id in names:
            end = source.end(later)
            break
    else:
        start = min([start, *map(source.start, source.around(statement, ast.For, ast.While))])
    reads = [name for name in editor.mentions(target.id, scope, ast.Load) if start <= source.start(name) < end]
    updates = (source.parent(n) for n in editor.mentions(target.id, scope, ast.Store) if start <= source.start(n) < end)
    if any(isinstance(update, ast.AugAssign) and not isinstance(update.op, ast.Add) for update in updates):
        return False
    return bool(reads) and all(_is_absorbed(editor, read, seen) for read in reads)

"""Edits for a call that refuses its operands: a conversion, a constant from `finfo`, no `out=`."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from torch import nn

from ..analysis.checks.facts import Facts, floats
from ..model.dtypes import HALVES, largest, name_of
from ..model.evidence import FunctionCall
from ..model.graph import Node
from . import other_paths, sentinels
from .editor import Editor, arguments, called, is_reference, keyword, parts
from .source import Edit, Proposal

_FILLS_A_COPY = ("index_", "scatter", "masked_scatter", "put")
_SUMS = ("index_add", "scatter_add", "index_reduce", "scatter_reduce")


def operands(editor: Editor, line: int, node: Node) -> Iterator[Proposal]:
    """Give the operands of a call one dtype."""
    statement = editor.statement(line)
    # The call that raised has no result.
    callers = sorted(editor.callers(line, node.call.name), key=lambda caller: bool(editor.dtypes(caller)))
    if node.call.name == "setitem" and isinstance(statement, ast.Assign):
        if isinstance(target := statement.targets[0], ast.Subscript):
            yield _like(editor, [statement.value], target.value, "the source to the destination's dtype")
        return
    if not callers:
        return
    call, given = callers[0], _operands(editor, callers[0])
    if isinstance(call, ast.Call):
        if out := keyword(call, "out"):
            yield _without_out(editor, statement, call, out)
            return
        modules = [value for value in editor.values(call.func) if isinstance(value, nn.Module)]
        if len(stored := {name_of(p.dtype) for module in modules for p in module.parameters()}) == 1:
            (dtype,) = stored
            has_weight = is_reference(call.func) and all(hasattr(module, "weight") for module in modules)
            spelled = f"{editor.code(call.func)}.weight.dtype" if has_weight else editor.spelled(f"torch.{dtype}")
            suffix = ".float()" if dtype == "float32" else f".to({spelled})"
            yield _converted(editor, given, dtype, suffix, "the input to the dtype of the weights")
            return
        if given and _accumulates(call) and editor.is_half(given[0]) and not any(map(editor.is_half, given[1:])):
            yield from _wide_sum(editor, given)
            return
        if given and (called(call).endswith("_") or called(call).startswith(_FILLS_A_COPY)):
            yield _like(editor, given[1:], given[0], "the source to the destination's dtype")
            return
    if any("float64" in editor.dtypes(operand) for operand in given):
        doubles = [operand for operand in given if "float64" in editor.dtypes(operand)]
        yield _converted(editor, doubles, "float32", ".float()", "the float64 operand to float32")
    if any("float32" in editor.dtypes(operand) for operand in given):
        yield _converted(editor, given, "float32", ".float()", "the half-precision operand to float32")
    for model in sorted(given, key=lambda operand: not editor.is_half(operand))[:1]:
        yield _like(editor, given, model, "one operand to the other's dtype")


def _accumulates(call: ast.Call) -> bool:
    flags = [given.value for given in call.keywords if given.arg == "accumulate"] + call.args[2:][-1:]
    is_put = called(call).rstrip("_") in ("index_put", "put")
    may_add = any(getattr(flag, "value", None) is not False for flag in flags)
    return called(call).startswith(_SUMS) or (is_put and may_add)


def _wide_sum(editor: Editor, given: list[ast.expr]) -> Iterator[Proposal]:
    """Converting the terms down would run, and lose the sum once a batch has many of them."""
    total, *terms = given
    definition = editor.definition(total) if isinstance(total, ast.Name) else None
    start = definition.value if definition and len(other_paths.bindings(editor, total)) == 1 else total
    if start and "zeros" in called(start):
        yield _converted(editor, [start, *terms], "float32", ".float()", "the sum to float32, and not its terms down")


def inputs_of(editor: Editor, line: int, function: FunctionCall) -> Iterator[Proposal]:
    """Do by hand what `cast_inputs` does only under autocast."""
    if function.forward.decorator and function.forward.decorator.cast_inputs == "float32":
        calls = (
            node for node in parts(editor.statement(line)) if isinstance(node, ast.Call) and called(node) == "apply"
        )
        given = [argument for call in calls for argument in call.args if editor.is_half(argument)]
        yield _converted(editor, given, "float32", ".float()", f"the inputs of {function.name} to float32")


def _operands(editor: Editor, node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.Call):
        found = [*([node.func.value] if isinstance(node.func, ast.Attribute) else []), *arguments(node)]
    else:
        found = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
    items = (item for part in found for item in (part.elts if isinstance(part, (ast.List, ast.Tuple)) else [part]))
    return list(filter(editor.is_float, items))


def _like(editor: Editor, given: list[ast.expr], model: ast.expr, what: str) -> Proposal:
    dtype = editor.dtype(model)
    named = [tensor for tensor in editor.tensors(model) if editor.dtypes(tensor) == {dtype}]
    if named:
        return _converted(editor, given, dtype, f".to({editor.code(named[0])}.dtype)", what)
    suffix = ".float()" if dtype == "float32" else f".to({editor.spelled(f'torch.{dtype}')})"
    return _converted(editor, given, dtype, suffix, what)


def _converted(editor: Editor, given: list[ast.expr], dtype: str, suffix: str, what: str) -> Proposal:
    edits: list[Edit] = []
    for operand in given:
        if editor.is_float(operand) and editor.dtypes(operand) != {dtype}:
            is_cast = isinstance(operand, ast.Call) and called(operand) in ("float", "half", "bfloat16", "double")
            source = getattr(getattr(operand, "func", None), "value", None)
            if is_cast and source and editor.dtypes(source) == {dtype}:
                edits.append(editor.replaced(operand, editor.operand(source)))
            else:
                edits += editor.suffixed(operand, suffix)
    return Proposal(f"Convert {what}.", edits, converts_only=True)


def _without_out(editor: Editor, statement: ast.stmt, call: ast.Call, out: ast.keyword) -> Proposal:
    rest = ", ".join(code for code in editor.written_arguments(call) if code != editor.code(out))
    plain = f"{editor.code(call.func)}({rest})"
    if isinstance(statement, ast.Expr) and statement.value is call and isinstance(out.value, ast.Subscript):
        text = f"{editor.code(out.value)} = {plain}"
    else:
        text = f"{editor.operand(out.value)}.copy_({plain})"
    advice = "Call the plain form, which autocast covers, and copy its result."
    return Proposal(advice, [editor.replaced(call, text)], converts_only=True)


def constant(editor: Editor, facts: Facts, nodes: list[Node]) -> Iterator[Proposal]:
    """Take a mask's constant from the format of the tensor that must hold it."""
    halves = (value.dtype for node in nodes[:2] for value in floats([*node.outputs, *node.inputs]))
    dtype = next((dtype for dtype in halves if dtype in HALVES), facts.settings.dtype)
    for site in dict.fromkeys(node.call.site for node in nodes[:2]):
        if site is None or site.file != editor.source.file:
            continue
        statement = editor.statement(site.line)
        large = [n for n in parts(statement) if largest(dtype) * 0.99 <= abs(editor.number(n) or 0) < float("inf")]
        large = [n for n in large if not isinstance(n, ast.IfExp)]
        outermost = [n for n in large if isinstance(n, ast.expr) and editor.source.parent(n) not in large]
        if not all(other_paths.is_fixed_number(editor, n) and sentinels.only_masks(editor, n) for n in outermost):
            continue
        named = [tensor for tensor in editor.tensors(statement) if editor.dtypes(tensor) == {dtype}]
        named += [
            part.value
            for part in parts(statement)
            if isinstance(part, ast.Attribute) and part.attr == "dtype" and editor.dtypes(part.value) == {dtype}
        ]
        spelled = f"{editor.code(named[0])}.dtype" if named else editor.spelled(f"torch.{dtype}")
        # A constant that is added to something needs room for it.
        for room in ("", " / 2") if facts.failure else (" / 2",):
            edits = []
            for number in outermost:
                end = "min" if (editor.number(number) or 0) < 0 else "max"
                text = f"{editor.spelled('torch.finfo')}({spelled}).{end}{room}"
                is_operand = isinstance(editor.source.parent(number), (ast.BinOp, ast.UnaryOp))
                is_bare = room and is_operand and not editor.is_in_parentheses(number)
                edits.append(editor.replaced(number, f"({text})" if is_bare else text))
            yield Proposal("Take the constant from the tensor's own format.", edits)


def limits_of_float32(editor: Editor, line: int) -> Iterator[Proposal]:
    """Take an eps or a floor from float32, where a half-precision dtype's is too large for the values."""
    read = (part for part in parts(editor.statement(line)) if isinstance(part, ast.Attribute))
    calls = (part.value for part in read if part.attr in ("eps", "tiny", "smallest_normal", "resolution"))
    dtypes = [call.args[0] for call in calls if isinstance(call, ast.Call) and called(call) == "finfo" and call.args]
    edits = [editor.replaced(dtype, editor.spelled("torch.float32")) for dtype in dtypes]
    yield Proposal("Use float32's constant here, whatever the tensor's dtype is.", edits, converts_only=True)

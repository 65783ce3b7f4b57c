"""Edits that write the same function in a form that half precision can take."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from contextlib import suppress

from torch import nn

from .editor import Assignment, CannotEdit, Editor, called, is_reference, parts
from .source import Edit, Proposal

_FUNCTIONAL = "torch.nn.functional"
_PRODUCTS = frozenset("matmul mm bmm einsum".split())


def proposals(editor: Editor, line: int) -> Iterator[Proposal]:
    """One for each form, wherever it stands in the statement on this line."""
    statement = editor.statement(line)
    for form in (_log_sigmoid, _log_softmax, _log_sum_exp, _softplus, _logistic, _with_logits, _scaled_first):
        with suppress(CannotEdit):
            rewrite = _Rewrite(editor, statement)
            nodes = [node for node in parts(statement) if isinstance(node, ast.expr) and editor.ran(node)]
            if advice := [said for node in nodes if (said := form(rewrite, node))]:
                yield Proposal(advice[0], rewrite.edits())


class _Rewrite:
    """Matches expressions, through the names that the function has given to their parts."""

    def __init__(self, editor: Editor, statement: ast.stmt) -> None:
        self.editor, self._statement = editor, statement
        self._edits: list[Edit] = []
        self._passed: dict[ast.expr, tuple[ast.Name, Assignment]] = {}
        self._skipped: dict[Assignment, list[ast.Name]] = {}
        self._named: dict[Assignment, tuple[ast.expr, str]] = {}

    def call(self, node: ast.expr, name: str) -> tuple[ast.expr, list[str]] | None:
        """The operand, and the code of the other arguments, if this is `torch.name(x, ...)` or `x.name(...)`."""
        editor = self.editor
        if not isinstance(node, ast.Call) or called(node) != name or name not in editor.calls(node):
            return None
        rest = editor.written_arguments(node)
        if isinstance(node.func, ast.Attribute) and editor.is_tensor(node.func.value):
            return node.func.value, rest
        return (node.args[0], rest[1:]) if node.args else None

    def behind(self, node: ast.expr, name: str) -> tuple[ast.expr, list[str]] | None:
        """The same, where the call may be converted to float32, or stand in an assignment just above."""
        while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and called(node) == "float":
            node = node.func.value
        if not isinstance(node, ast.Name):
            return self.call(node, name)
        definition = self.editor.definition(node)
        if not (definition and definition.value and definition in self.editor.block(self._statement)):
            return None
        if found := self.call(definition.value, name):
            self._passed[found[0]] = node, definition
        return found

    def code(self, operand: ast.expr, name: str = "logits") -> str:
        """The code for an operand that `behind` has found. One from an earlier line may need a name."""
        editor = self.editor
        if operand not in self._passed:
            return editor.code(operand)
        use, definition = self._passed[operand]
        self._skipped.setdefault(definition, []).append(use)
        stores = editor.mentions(getattr(operand, "id", ""), editor.scope(use), ast.Store)
        if isinstance(operand, ast.Name) and not any(definition.lineno <= n.lineno < use.lineno for n in stores):
            return operand.id
        return self._named.setdefault(definition, (operand, editor.fresh_name(name, use)))[1]

    def tight(self, operand: ast.expr) -> str:
        return self.code(operand) if operand in self._passed else self.editor.operand(operand)

    def put(self, node: ast.expr, function: str, *arguments: str) -> None:
        self._edits.append(self.editor.replaced(node, f"{self.editor.spelled(function)}({', '.join(arguments)})"))

    def put_text(self, node: ast.expr, text: str) -> None:
        self._edits.append(self.editor.replaced(node, text))

    def edits(self) -> list[Edit]:
        editor, edits = self.editor, list(self._edits)
        for definition, uses in self._skipped.items():
            is_unused = set(editor.mentions(uses[0].id, editor.scope(definition), ast.Load)) <= set(uses)
            if definition in self._named:
                operand, name = self._named[definition]
                line = f"{name} = {editor.code(operand)}"
                if is_unused:
                    edits.append(editor.replaced(definition, line))
                else:
                    start, end = editor.source.start(operand), editor.source.end(operand)
                    if editor.is_in_parentheses(operand):
                        start, end = start - 1, end + 1
                    edits += [editor.line_before(definition, line), editor.span(start, end, name)]
            elif is_unused:
                edits.append(editor.removed(definition))
        return edits

    def beside_one(self, node: ast.expr, operator: type[ast.operator]) -> ast.expr | None:
        """`x`, in `1 - x` or `1 + x`."""
        if not (isinstance(node, ast.BinOp) and isinstance(node.op, operator)):
            return None
        if _is_one(node.left):
            return node.right
        return node.left if operator is ast.Add and _is_one(node.right) else None


def _is_one(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and node.value == 1


def _negated(node: ast.expr) -> ast.expr | None:
    return node.operand if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub) else None


def _log_sigmoid(rewrite: _Rewrite, node: ast.expr) -> str | None:
    log, log1p = rewrite.call(node, "log"), rewrite.call(node, "log1p")
    complement = rewrite.beside_one(log[0], ast.Sub) if log else _negated(log1p[0]) if log1p else None
    if complement and (sigmoid := rewrite.behind(complement, "sigmoid")):
        rewrite.put(node, f"{_FUNCTIONAL}.logsigmoid", f"-{rewrite.tight(sigmoid[0])}")
        return "Use the fused form: log(1 - sigmoid(x)) is logsigmoid(-x)."
    if log and (sigmoid := rewrite.behind(log[0], "sigmoid")):
        rewrite.put(node, f"{_FUNCTIONAL}.logsigmoid", rewrite.code(sigmoid[0]))
        return "Use the fused form: log(sigmoid(x)) is logsigmoid(x)."
    return None


def _log_softmax(rewrite: _Rewrite, node: ast.expr) -> str | None:
    if (log := rewrite.call(node, "log")) and (softmax := rewrite.behind(log[0], "softmax")):
        rewrite.put_text(node, f"{rewrite.tight(softmax[0])}.log_softmax({', '.join(softmax[1])})")
        return "Use the fused form: log(softmax(x)) is log_softmax(x)."
    return None


def _log_sum_exp(rewrite: _Rewrite, node: ast.expr) -> str | None:
    total = rewrite.call(log[0], "sum") if (log := rewrite.call(node, "log")) else None
    if total and total[1] and (exp := rewrite.behind(total[0], "exp")):
        rewrite.put_text(node, f"{rewrite.tight(exp[0])}.logsumexp({', '.join(total[1])})")
        return "Use the fused form: log(sum(exp(x))) is logsumexp(x)."
    return None


def _softplus(rewrite: _Rewrite, node: ast.expr) -> str | None:
    log, log1p = rewrite.call(node, "log"), rewrite.call(node, "log1p")
    term = rewrite.beside_one(log[0], ast.Add) if log else log1p[0] if log1p else None
    if term and (exp := rewrite.behind(term, "exp")):
        rewrite.put(node, f"{_FUNCTIONAL}.softplus", rewrite.code(exp[0]))
        return "Use the fused form: log(1 + exp(x)) is softplus(x)."
    return None


def _logistic(rewrite: _Rewrite, node: ast.expr) -> str | None:
    term = rewrite.beside_one(divisor, ast.Add) if (divisor := rewrite.beside_one(node, ast.Div)) else None
    if term and (exp := rewrite.call(term, "exp")):
        plain = _negated(exp[0])
        rewrite.put(node, "torch.sigmoid", rewrite.code(plain) if plain else f"-{rewrite.tight(exp[0])}")
        return "Use the fused form: 1 / (1 + exp(-x)) is sigmoid(x)."
    return None


def _with_logits(rewrite: _Rewrite, node: ast.expr) -> str | None:
    editor = rewrite.editor
    if not (isinstance(node, ast.Call) and node.args and "binary_cross_entropy" in editor.calls(node)):
        return None
    modules = [value for value in editor.values(node.func) if type(value) is nn.BCELoss]
    is_known = is_reference(node.func) if modules else called(node) == "binary_cross_entropy"
    if not is_known or not (sigmoid := rewrite.behind(node.args[0], "sigmoid")):
        return None
    rest = editor.written_arguments(node)[1:]
    if any(module.weight is not None for module in modules):
        rest.append(f"weight={editor.code(node.func)}.weight")
    if any(module.reduction != "mean" for module in modules):
        rest.append(f"reduction={editor.code(node.func)}.reduction")
    rewrite.put(node, f"{_FUNCTIONAL}.binary_cross_entropy_with_logits", rewrite.code(sigmoid[0]), *rest)
    return "Drop the sigmoid, and give the logits to the loss."


def _scaled_first(rewrite: _Rewrite, node: ast.expr) -> str | None:
    editor = rewrite.editor
    if not (isinstance(node, ast.BinOp) and isinstance(node.op, (ast.Mult, ast.Div))):
        return None
    product, factor, divides = node.left, editor.number(node.right), isinstance(node.op, ast.Div)
    if not factor or (abs(factor) > 1) != divides:
        return None
    is_power = isinstance(node.right, ast.BinOp) and isinstance(node.right.op, ast.Pow)
    scale = f"{'/' if divides else '*'} {editor.code(node.right) if is_power else editor.operand(node.right)}"
    if isinstance(product, ast.BinOp) and isinstance(product.op, ast.MatMult):
        rewrite.put_text(node, f"({editor.operand(product.left)} {scale}) @ {editor.operand(product.right)}")
    elif isinstance(product, ast.Call) and called(product) in _PRODUCTS & editor.calls(product):
        if (first := next(filter(editor.is_float, product.args), None)) is None:
            return None
        source = editor.source
        head = source.text[source.start(product) : source.start(first)]
        tail = source.text[source.end(first) : source.end(product)]
        rewrite.put_text(node, f"{head}{editor.operand(first)} {scale}{tail}")
    else:
        return None
    return "Scale an operand before the product, not the result after it."

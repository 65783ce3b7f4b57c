"""Edits that write the same function in a form that half precision can take."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from contextlib import suppress

from torch import nn

from . import flow, other_paths
from .editor import Assignment, CannotEdit, Editor, arguments, called, keyword, parts
from .source import Edit, Proposal

_FUNCTIONAL = "torch.nn.functional"
_LOG_SIGMOID = "Use the fused form: `logsigmoid` for the logarithm of a sigmoid, or of one minus it."
_PRODUCTS = frozenset("matmul mm bmm einsum".split())


def proposals(editor: Editor, line: int) -> Iterator[Proposal]:
    """One for each form, wherever it stands in the statement on this line."""
    statement = editor.statement(line)
    forms = _log_sigmoid, _log_softmax, _log_sum_exp, _softplus, _log_expm1, _logistic, _with_logits, _scaled_first
    for form in forms:
        with suppress(CannotEdit):
            rewrite = _Rewrite(editor)
            nodes = [node for node in parts(statement) if isinstance(node, ast.expr) and editor.ran(node)]
            if advice := [said for node in nodes if (said := form(rewrite, node))]:
                yield Proposal(advice[0], rewrite.edits())


class _Rewrite:
    """Matches expressions, through the names that the function has given to their parts."""

    def __init__(self, editor: Editor) -> None:
        self.editor = editor
        self._edits: list[Edit] = []
        self._passed: dict[ast.expr, tuple[ast.Name, Assignment]] = {}
        self._skipped: dict[Assignment, list[ast.Name]] = {}
        self._named: dict[Assignment, tuple[ast.expr, str]] = {}
        self._converted: set[ast.expr] = set()

    def call(self, node: ast.expr, name: str) -> tuple[ast.expr, list[str]] | None:
        """The operand, and the code of the other arguments, if this is `torch.name(x, ...)` or `x.name(...)`."""
        editor = self.editor
        if not isinstance(node, ast.Call) or called(node) != name or name not in editor.calls(node):
            return None
        if keyword(node, "out"):
            return None
        rest = editor.written_arguments(node)
        if isinstance(node.func, ast.Attribute) and editor.is_tensor(node.func.value):
            return node.func.value, rest
        return (node.args[0], rest[1:]) if node.args else None

    def behind(self, node: ast.expr, name: str) -> tuple[ast.expr, list[str]] | None:
        """The same, where the call may be converted to float32, or stand in an assignment that is sure to hold."""
        editor, is_converted = self.editor, False
        while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and called(node) == "float":
            node, is_converted = node.func.value, True
        definition = flow.sure_definition(editor, node) if isinstance(node, ast.Name) else None
        call = definition.value if definition and definition.value else node
        found = self.call(call, name)
        # A fused form saves its operand for backward, where the old one saved its result.
        if found is None or flow.is_written_later(editor, found[0]):
            return None
        if definition and isinstance(node, ast.Name):
            if not all(_can_be_read_later(given, node.id) for given in _other_arguments(call, found[0])):
                return None
            self._passed[found[0]] = node, definition
        self._converted.discard(found[0])
        if is_converted:
            self._converted.add(found[0])
        return found

    def code(self, operand: ast.expr) -> str:
        """The code for an operand that `behind` has found."""
        if operand in self._passed or operand in self._converted:
            return self.tight(operand)
        return self.editor.code(operand)

    def tight(self, operand: ast.expr) -> str:
        """The same, fit to stand beside an operator or a dot."""
        code = self._name_for(operand) if operand in self._passed else self.editor.operand(operand)
        return f"{code}.float()" if operand in self._converted else code

    def _name_for(self, operand: ast.expr) -> str:
        """An operand from an earlier line needs a name, unless it has one that the line does not take."""
        use, definition = self._passed[operand]
        self._skipped.setdefault(definition, []).append(use)
        if isinstance(operand, ast.Name) and operand.id != use.id:
            return operand.id
        if definition not in self._named:
            taken = [name for _, name in self._named.values()]
            self._named[definition] = operand, self.editor.fresh_name("logits" + "_" * len(taken), use)
        return self._named[definition][1]

    def put(self, node: ast.expr, function: str, *arguments: str) -> None:
        self._edits.append(self.editor.replaced(node, f"{self.editor.spelled(function)}({', '.join(arguments)})"))

    def put_text(self, node: ast.expr, text: str) -> None:
        self._edits.append(self.editor.replaced(node, text))

    def edits(self) -> list[Edit]:
        editor, edits = self.editor, list(self._edits)
        for definition, uses in self._skipped.items():
            is_unused = not flow.is_read_elsewhere(editor, definition, uses)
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


def _other_arguments(call: ast.expr, operand: ast.expr) -> list[ast.expr]:
    return [given for given in arguments(call) if given is not operand] if isinstance(call, ast.Call) else []


def _can_be_read_later(argument: ast.expr, assigned: str) -> bool:
    return not any(isinstance(part, ast.Call) or getattr(part, "id", "") == assigned for part in ast.walk(argument))


def _is_one(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and node.value == 1


def _negated(node: ast.expr) -> ast.expr | None:
    return node.operand if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub) else None


def _under_log_of_complement(rewrite: _Rewrite, node: ast.expr) -> ast.expr | None:
    """`p`, in `log(1 - p)` or `log1p(-p)`."""
    if log := rewrite.call(node, "log"):
        return rewrite.beside_one(log[0], ast.Sub)
    log1p = rewrite.call(node, "log1p")
    return _negated(log1p[0]) if log1p else None


def _log_sigmoid(rewrite: _Rewrite, node: ast.expr) -> str | None:
    log, complement = rewrite.call(node, "log"), _under_log_of_complement(rewrite, node)
    if complement and (sigmoid := rewrite.behind(complement, "sigmoid")):
        rewrite.put(node, f"{_FUNCTIONAL}.logsigmoid", f"-{rewrite.tight(sigmoid[0])}")
        return _LOG_SIGMOID
    if log and (sigmoid := rewrite.behind(log[0], "sigmoid")):
        rewrite.put(node, f"{_FUNCTIONAL}.logsigmoid", rewrite.code(sigmoid[0]))
        return _LOG_SIGMOID
    return None


def _log_softmax(rewrite: _Rewrite, node: ast.expr) -> str | None:
    if (log := rewrite.call(node, "log")) and (softmax := rewrite.behind(log[0], "softmax")):
        rewrite.put_text(node, f"{rewrite.tight(softmax[0])}.log_softmax({', '.join(softmax[1])})")
        return "Use the fused form: `log_softmax` for the logarithm of a softmax."
    return None


def _log_sum_exp(rewrite: _Rewrite, node: ast.expr) -> str | None:
    total = rewrite.call(log[0], "sum") if (log := rewrite.call(node, "log")) else None
    if total and total[1] and (exp := rewrite.behind(total[0], "exp")):
        rewrite.put_text(node, f"{rewrite.tight(exp[0])}.logsumexp({', '.join(total[1])})")
        return "Use the fused form: `logsumexp` for the logarithm of a sum of exponentials."
    return None


def _softplus(rewrite: _Rewrite, node: ast.expr) -> str | None:
    log, log1p = rewrite.call(node, "log"), rewrite.call(node, "log1p")
    term = rewrite.beside_one(log[0], ast.Add) if log else log1p[0] if log1p else None
    if term and (exp := rewrite.behind(term, "exp")):
        rewrite.put(node, f"{_FUNCTIONAL}.softplus", rewrite.code(exp[0]))
        return "Use the fused form: this is `softplus`."
    return None


def _log_expm1(rewrite: _Rewrite, node: ast.expr) -> str | None:
    if (complement := _under_log_of_complement(rewrite, node)) and (exp := rewrite.behind(complement, "exp")):
        rewrite.put(node, "torch.log", f"-{rewrite.editor.spelled('torch.expm1')}({rewrite.code(exp[0])})")
        return "Use `expm1`, which keeps its digits where the exponential is close to 1."
    return None


def _logistic(rewrite: _Rewrite, node: ast.expr) -> str | None:
    term = rewrite.beside_one(divisor, ast.Add) if (divisor := rewrite.beside_one(node, ast.Div)) else None
    if term and (exp := rewrite.call(term, "exp")):
        plain = _negated(exp[0])
        rewrite.put(node, "torch.sigmoid", rewrite.code(plain) if plain else f"-{rewrite.tight(exp[0])}")
        return "Use the fused form: this is `sigmoid`."
    return None


def _with_logits(rewrite: _Rewrite, node: ast.expr) -> str | None:
    editor = rewrite.editor
    if not (isinstance(node, ast.Call) and node.args and "binary_cross_entropy" in editor.calls(node)):
        return None
    modules = [value for value in editor.values(node.func) if type(value) is nn.BCELoss]
    made = other_paths.constructions(editor, node.func, nn.BCELoss)
    is_known = bool(made) if modules else called(node) == "binary_cross_entropy"
    if not is_known or not (sigmoid := rewrite.behind(node.args[0], "sigmoid")):
        return None
    rest, has_options = editor.written_arguments(node)[1:], any(map(arguments, made))
    if has_options or any(module.weight is not None or module.reduction != "mean" for module in modules):
        rest += [f"{option}={editor.code(node.func)}.{option}" for option in ("weight", "reduction")]
    rewrite.put(node, f"{_FUNCTIONAL}.binary_cross_entropy_with_logits", rewrite.code(sigmoid[0]), *rest)
    return "Drop the sigmoid, and give the logits to the loss."


def _scaled_first(rewrite: _Rewrite, node: ast.expr) -> str | None:
    editor = rewrite.editor
    if not (isinstance(node, ast.BinOp) and isinstance(node.op, (ast.Mult, ast.Div))):
        return None
    product, factor, divides = node.left, editor.number(node.right), isinstance(node.op, ast.Div)
    if not factor or (abs(factor) > 1) != divides or not other_paths.is_number(editor, node.right):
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

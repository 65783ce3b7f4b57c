"""Edits that keep some calls in float32: their operands are converted, and autocast is turned off for products.

A block with autocast off is called an island. `rerun/upcast.py` does the same to a call while it runs. An edit sees
only expressions, so it may miss or spoil something, and several are proposed for `trials.py` to run.
"""

from __future__ import annotations

import ast
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum, auto
from types import FunctionType
from typing import NamedTuple, TypeGuard

import torch
from torch import nn

from ..analysis.checks.errors import is_ban
from ..analysis.checks.facts import Facts, in_place, is_half
from ..model.dtypes import HALVES, largest
from ..model.graph import Node, Site
from ..runtime.autocast.cast_lists import LOWER
from ..runtime.internals import frames
from ..runtime.internals.compat import HALF_DTYPES
from ..runtime.internals.modules import has_forward_hooks
from . import flow, other_paths, sentinels
from .editor import SIMPLE_STATEMENTS, CannotEdit, Editor, arguments, called, is_reference, keyword, parts
from .source import Edit, Proposal

Lowered = set[tuple[Site | None, str]]  # The calls that autocast runs in half precision, by line and name.

_CASTS = frozenset("half bfloat16 to type type_as".split())
_FUNCTIONAL = {nn.Linear: "linear", nn.Conv1d: "conv1d", nn.Conv2d: "conv2d", nn.Conv3d: "conv3d"}
_CONVERT = "Convert to float32 before this is computed."
_ISLAND = "Compute this in float32, with autocast off."


class _EditReach(Enum):
    """Which statements an edit takes in. Each adds to the one before."""

    OWN = auto()  # Those of the nodes.
    READERS = auto()  # The layers and statements that read their results.
    MAKERS = auto()  # The statements that make their operands.
    MAKERS_FOR_READERS = auto()  # Those that make the other operands of the readers.


class _Extent(NamedTuple):
    """Of one edit. `islands`: it turns autocast off for products. `narrows`: it converts its last result back."""

    reach: _EditReach
    islands: bool = False
    narrows: bool = False


def proposals(editors: dict[str, Editor], facts: Facts, nodes: list[Node], causes: list[Node]) -> Iterator[Proposal]:
    """Edits that keep these nodes in float32, from the smallest to the widest. None may leave out the `causes`."""
    outputs = {output.node_id for output in facts.evidence.outputs}
    if any(node.reason == "explicit" and is_half(node) and node.id in outputs for node in nodes):
        return  # The code converts what it returns, so its callers count on that dtype.
    by_file: dict[str, list[Node]] = defaultdict(list)
    for node in nodes:
        is_work = node.kind == "op" or node.reason == "explicit" or node in causes
        if is_work and node.call.site and node.call.site.file in editors:
            by_file[node.call.site.file].append(node)
    lowered = {(node.call.site, node.call.name) for node in facts.nodes if lowers(node)}
    needs_island = any((node.call.site, node.call.name) in lowered for node in causes)
    for extent in _extents(facts.uses_autocast, needs_island):
        with suppress(CannotEdit):
            plans = [_Float32Statements(editors[file], found, lowered, extent) for file, found in by_file.items()]
            edits = [edit for plan in plans for edit in plan.edits(facts.settings.rules)]
            advice = _ISLAND if any(plan.islands for plan in plans) else _CONVERT
            yield Proposal(advice, edits, converts_only=True)


def _extents(uses_autocast: bool, needs_island: bool) -> list[_Extent]:
    """The edits to try, in order."""
    if uses_autocast:
        return [
            _Extent(_EditReach.OWN, islands=needs_island),
            _Extent(_EditReach.OWN, islands=True),
            _Extent(_EditReach.OWN, islands=needs_island, narrows=True),
            _Extent(_EditReach.MAKERS, islands=needs_island),
            _Extent(_EditReach.MAKERS, islands=True),
            _Extent(_EditReach.MAKERS_FOR_READERS, islands=needs_island),
        ]
    # With half-precision weights, the code that follows expects the dtype that it had.
    return [
        _Extent(_EditReach.OWN, narrows=True),
        _Extent(_EditReach.OWN),
        _Extent(_EditReach.READERS, narrows=True),
        _Extent(_EditReach.MAKERS, narrows=True),
        _Extent(_EditReach.MAKERS),
        _Extent(_EditReach.MAKERS_FOR_READERS),
    ]


def lowers(node: Node) -> bool:
    """Whether it cannot run in float32 with autocast on."""
    return node.policy == LOWER or is_ban(node.error) or (node.reason == "autocast" and is_half(node))


class _Float32Statements:
    """The statements of one file to compute in float32, each with the expressions in it that are its targets."""

    def __init__(self, editor: Editor, nodes: list[Node], lowered: Lowered, extent: _Extent) -> None:
        self._editor = editor
        self._extent = extent
        self._targets: dict[ast.stmt, list[ast.AST]] = defaultdict(list)
        self.islands: set[ast.stmt] = set()
        self._wide: set[ast.stmt] = set()  # The statements whose value is float32 by now.
        self._edits: list[Edit] = []
        # Autocast decides the dtype of these expressions, whatever their operands are.
        here = [(site.line, name) for site, name in lowered if site and site.file == editor.source.file]
        self._products: set[ast.AST] = {caller for line, name in here for caller in editor.callers(line, name)}
        one_of_each = {(node.call.site, node.call.name, node.op): node for node in nodes}
        for node in one_of_each.values():
            self._add_node(node)
        if extent.reach is not _EditReach.OWN:
            for statement in list(self._targets):
                self._add_neighbours(statement)

    def _add_neighbours(self, statement: ast.stmt) -> None:
        """Add what is within the edit's reach from one of the nodes' own statements."""
        self._targets[statement] += self._layers_around(statement)
        readers = list(self._readers(statement))
        traced_back = []
        if self._extent.reach is _EditReach.MAKERS:
            traced_back = [statement]
        elif self._extent.reach is _EditReach.MAKERS_FOR_READERS:
            traced_back = [statement, *readers]
        makers = [maker for one in traced_back for maker in self._makers(one) if maker is not statement]
        for other in [*readers, *makers]:
            self._targets[other].append(other)
            if self._extent.islands and not self._products.isdisjoint(parts(other)):
                self.islands.add(other)

    def _add_node(self, node: Node) -> None:
        """Add the expressions that made a node, and the definition of a half-precision tensor that it writes."""
        editor = self._editor
        line = node.call.site.line if node.call.site else 0
        callers = editor.callers(line, node.call.name)
        statement = next(editor.source.around(callers[0], ast.stmt)) if callers else editor.statement(line)
        if lowers(node) or not self._products.isdisjoint(callers):
            if not self._extent.islands:
                return
            self.islands.add(statement)
        self._targets[statement].extend(callers if callers else [statement])
        if in_place(node) and node.inputs and node.inputs[0].dtype in HALVES:
            for written in self._targets[statement]:
                definition = editor.definition(name) if (name := _written_name(written)) else None
                # Converting another name for a tensor, or a slice of it, would lose the write.
                if definition and not isinstance(definition.value, (ast.Name, ast.Attribute, ast.Subscript)):
                    self._targets[definition].append(definition)

    def _layers_around(self, statement: ast.stmt) -> list[ast.Call]:
        """The calls of layers with half-precision weights that would get a float32 argument, from the inside out."""
        editor, targets = self._editor, self._targets[statement]
        calls = (call for target in targets for call in editor.source.around(target, ast.Call) if call not in targets)
        return [call for call in calls if len(call.args) == 1 and _has_half_weights(editor.values(call.func))]

    def _makers(self, statement: ast.stmt) -> Iterator[ast.stmt]:
        names = (name for name in parts(statement) if isinstance(name, ast.Name) and self._editor.is_half(name))
        return filter(None, map(self._editor.definition, names))

    def _readers(self, statement: ast.stmt) -> Iterator[ast.stmt]:
        editor = self._editor
        for later in editor.block(statement):
            reads = (name for name in parts(later) if isinstance(name, ast.Name) and editor.is_half(name))
            if isinstance(later, SIMPLE_STATEMENTS) and any(editor.definition(name) is statement for name in reads):
                yield later

    def edits(self, device: str) -> list[Edit]:
        """Make the edits. The islands turn off autocast for this kind of `device`."""
        statements = sorted(self._targets, key=self._editor.source.start)
        for statement in statements:
            self._widen_statement(statement)
        if self._extent.narrows and statements:
            self._narrow(statements[-1])
        groups = self._adjacent([statement for statement in statements if statement in self.islands])
        islands = [edit for group in groups for edit in self._editor.without_autocast(group[0], group[-1], device)]
        return [*islands, *self._edits]

    def _adjacent(self, statements: list[ast.stmt]) -> list[list[ast.stmt]]:
        """Group the statements that follow one another in a block, and so can share an island."""
        groups: list[list[ast.stmt]] = []
        for statement in statements:
            yields = any(isinstance(part, ast.Yield) for part in parts(statement))
            if yields or not isinstance(statement, SIMPLE_STATEMENTS):
                raise CannotEdit
            block = self._editor.block(statement)
            index = block.index(statement)
            if groups and index > 0 and block[index - 1] is groups[-1][-1]:
                groups[-1].append(statement)
            else:
                groups.append([statement])
        return groups

    def _widen_statement(self, statement: ast.stmt) -> None:
        """Widen the outermost targets of a statement, and remove it if that leaves only `x = x`."""
        editor = self._editor
        targets = self._targets[statement]
        earlier_edits = len(self._edits)
        value = getattr(statement, "value", None)
        is_island = statement in self.islands
        if is_island or statement in targets:
            targets = [value] if value else []
        for target in dict.fromkeys(targets):
            if not any(outer in targets for outer in editor.source.around(target, ast.expr)):
                self._widen(target, is_island)
        if len(self._edits) > earlier_edits or is_island or any(map(self._is_wide, parts(statement))):
            self._wide.add(statement)
        if isinstance(statement, ast.Assign):
            text = editor.source.edited(self._edits[earlier_edits:]) or ""
            first_line = text[editor.source.start(statement) :].split("\n")[0]
            name = editor.code(statement.targets[0])
            if not is_island and first_line.split("#")[0].split() == [name, "=", name]:
                self._edits[earlier_edits:] = [editor.removed(statement)]

    def _is_wide(self, node: ast.AST) -> bool:
        """Whether it is a name that was half precision, and that the edits so far have made float32."""
        if not (isinstance(node, ast.Name) and self._wide and self._editor.is_half(node)):
            return False
        return self._editor.definition(node) in self._wide

    def _widen(self, node: ast.AST, is_island: bool) -> None:
        """Make an expression compute in float32, by converting what it starts from."""
        editor = self._editor
        if isinstance(node, ast.expr) and any(_is_half_dtype(value) for value in editor.values(node)):
            self._edits.append(editor.replaced(node, editor.spelled("torch.float32")))
        elif isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)):
            inner = getattr(node, "value", None)
            if inner and editor.is_half(node) and (editor.is_half(inner) or not editor.is_tensor(inner)):
                if isinstance(inner, (ast.Call, ast.BinOp)) or self._is_wide(inner):
                    self._widen(inner, is_island)
                else:
                    self._convert(node)
            elif not self._is_wide(node):
                self._convert(node, is_island)
        elif isinstance(node, ast.expr) and node in self._products and not is_island:
            self._convert(node)
        elif isinstance(node, ast.Call):
            self._widen_call(node, is_island)
        elif isinstance(node, ast.Compare):
            for side in (node.left, *node.comparators):
                if not is_reference(side):  # It has been rounded already.
                    self._widen(side, is_island)
        elif isinstance(node, ast.IfExp):
            self._widen(node.body, is_island)
            self._widen(node.orelse, is_island)
        elif not isinstance(node, (ast.Lambda, ast.comprehension, ast.JoinedStr)):
            for child in ast.iter_child_nodes(node):
                self._widen(child, is_island)

    def _widen_call(self, call: ast.Call, is_island: bool) -> None:
        editor = self._editor
        name = called(call)
        operands = arguments(call)
        receiver = call.func.value if isinstance(call.func, ast.Attribute) else None
        receiver = receiver if receiver and editor.is_tensor(receiver) else None
        modules = [value for value in editor.values(call.func) if isinstance(value, nn.Module)]
        reads_shape = receiver and editor.dtypes(call) == {None} and editor.calls(call) <= {"size", "dim"}
        if name == "len" or reads_shape:
            return
        if receiver and name in _CASTS and editor.is_half(call):
            self._drop_cast(call, receiver, is_island)
        elif receiver and name == "float":
            stays_half = receiver in self._products and not is_island
            if not is_reference(receiver) and not stays_half:
                self._widen(receiver, is_island)
        elif (name.startswith("new_") or name.endswith("_like")) and editor.is_half(call):
            self._edits.append(editor.with_keyword(call, "dtype", editor.spelled("torch.float32")))
        elif any(map(_is_users, editor.values(call.func))) and not is_island:
            self._convert(call)
        elif _has_half_weights(modules):
            is_wanted = any(part in targets for targets in self._targets.values() for part in parts(call))
            if is_wanted or any(map(self._is_wide, parts(call))):
                self._widen_weights(call, modules, is_island)
            else:
                self._convert(call)
        else:
            operands = [receiver, *operands] if receiver else operands
            if keyword(call, "out") or keyword(call, "inplace") or any(getattr(m, "inplace", False) for m in modules):
                raise CannotEdit
            is_write = name.endswith("_") and operands and not isinstance(operands[0], (ast.Call, ast.BinOp))
            for operand in operands[1:] if is_write else operands:
                self._widen(operand, is_island)

    def _drop_cast(self, call: ast.Call, receiver: ast.expr, is_island: bool) -> None:
        """Remove a conversion to half precision, and keep what else the call does."""
        editor = self._editor
        given = arguments(call)
        self._widen(receiver, is_island)
        is_float32 = editor.dtypes(receiver) <= {"float32", *HALVES}
        if len(given) == 1 and editor.is_tensor(given[0]):  # `x.to(y)` moves the tensor too.
            dtype = "" if is_float32 else f", {editor.spelled('torch.float32')}"
            rest = f".to({editor.operand(given[0])}.device{dtype})"
        elif not given or (len(given) == 1 and any(map(_is_half_dtype, editor.values(given[0])))):
            rest = "" if is_float32 else ".float()"
        else:
            for argument in given:
                self._widen(argument, is_island)
            return
        outer = editor.source.parent(call)
        names = outer.targets if isinstance(outer, ast.Assign) else []
        if not isinstance(receiver, ast.BinOp) and any(flow.is_written_later(editor, name) for name in names):
            rest += ".clone()"  # The cast made a copy, and some path writes to it.
        dot = editor.source.text.rindex(".", 0, editor.source.end(call.func))
        self._edits.append(editor.span(dot, editor.source.end(call), rest))

    def _widen_weights(self, call: ast.Call, modules: list[nn.Module], is_island: bool) -> None:
        """Call a layer that is stored in half precision on float32 copies of its weights."""
        editor = self._editor
        first = modules[0]
        layer = editor.operand(call.func)
        has_buffers = any(b.is_floating_point() for module in modules for b in module.buffers())
        if len(call.args) != 1 or call.keywords or has_buffers or not all(map(_is_plain, parts(call.func))):
            raise CannotEdit
        self._widen(call.args[0], is_island)
        start, end = editor.source.start(call), editor.source.end(call)
        if self._has_functional_form(call, modules):
            rest = [f"{layer}.weight.float()", "None" if first.bias is None else f"{layer}.bias.float()"]
            if type(first) is not nn.Linear:
                rest += [f"{layer}.{name}" for name in ("stride", "padding", "dilation", "groups")]
            head = editor.spelled(f"torch.nn.functional.{_FUNCTIONAL[type(first)]}") + "("
            self._edits.append(editor.span(end - 1, end - 1, ", " + ", ".join(rest).removesuffix(", None")))
        else:
            weights = f"{{name: weight.float() for name, weight in {layer}.named_parameters()}}"
            head = f"{editor.spelled('torch.func.functional_call')}({layer}, {weights}, "
        self._edits.append(editor.span(start, editor.source.text.index("(", editor.source.end(call.func)) + 1, head))

    def _has_functional_form(self, call: ast.Call, modules: list[nn.Module]) -> bool:
        """Whether one call of `nn.functional` does what each of these layers does, in any configuration."""
        first = modules[0]
        forms = {(type(m), getattr(m, "bias", None) is None, getattr(m, "padding_mode", "zeros")) for m in modules}
        if type(first) not in _FUNCTIONAL or len(forms) > 1 or any(map(has_forward_hooks, modules)):
            return False
        constructions = other_paths.constructions(self._editor, call.func, type(first))
        return {_has_bias(construction) for construction in constructions} == {first.bias is not None}

    def _convert(self, node: ast.expr, is_island: bool = False) -> None:
        """Add `.float()` to a half-precision expression.

        In an island, a float32 one gets it too if another path may make it in half precision.
        """
        editor = self._editor
        sources = other_paths.untaken_sources(editor, node) if editor.is_float(node) else []
        may_be_half = is_island and editor.dtypes(node) == {"float32"} and any(map(_computes, sources))
        if not (editor.is_half(node) or may_be_half):
            return
        if other_paths.may_be_no_tensor(editor, node):
            raise CannotEdit
        suffix = ".float()"
        if other_paths.may_exceed_float32(sources):
            if not all(map(_is_plain, parts(node))):
                raise CannotEdit
            dtypes = f"{editor.operand(node)}.dtype, {editor.spelled('torch.float32')}"
            suffix = f".to({editor.spelled('torch.promote_types')}({dtypes}))"
        self._edits += editor.suffixed(node, suffix)

    def _narrow(self, statement: ast.stmt) -> None:
        """Convert the result of the last statement back to the dtype that it had."""
        editor = self._editor
        value = getattr(statement, "value", None)
        witnesses = self._still_half(statement)
        if layers := self._layers_around(statement):
            value = layers[0].args[0]
        elif not isinstance(statement, (ast.Assign, ast.AnnAssign, ast.Return)):
            raise CannotEdit
        if not (value and editor.is_half(value)):
            raise CannotEdit
        read = (part for other in self._targets for part in parts(other))
        numbers = (abs(editor.number(part) or 0) for part in read if not _is_divisor(editor, part))
        if any(largest(editor.dtype(value)) < n < math.inf for n in numbers) and not sentinels.absorbs(statement):
            raise CannotEdit  # The mask would become infinite, and a row that is all masked would become NaN.
        dtype = f"{editor.code(witnesses[0])}.dtype" if witnesses else editor.spelled(f"torch.{editor.dtype(value)}")
        opening, *closing = editor.suffixed(value, f".to({dtype})")
        self._edits = [opening, *self._edits, *closing] if closing else [*self._edits, opening]

    def _still_half(self, statement: ast.stmt) -> list[ast.expr]:
        """The tensors that are still half precision at a statement, so that an edit can ask one for its dtype."""
        editor = self._editor
        own = [name for name in editor.tensors(statement) if editor.is_half(name) and not self._is_wide(name)]
        assigned = {name.id for other in self._targets for name in parts(other) if _is_store(name)}
        read = [name for other in self._targets for name in editor.tensors(other) if editor.is_half(name)]
        in_scope = [name for name in read if editor.scope(name) is editor.scope(statement)]
        return own + [name for name in in_scope if editor.code(name) not in assigned]


def _written_name(node: ast.AST) -> ast.Name | None:
    """`total`, in `total += x`, `total[i] = x` and `total.add_(x)`."""
    target: ast.AST | None = None
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        target = node.func.value
    elif isinstance(node, (ast.AugAssign, ast.Assign)):
        target = node.target if isinstance(node, ast.AugAssign) else node.targets[0]
    target = target.value if isinstance(target, ast.Subscript) else target
    return target if isinstance(target, ast.Name) else None


def _has_bias(layer: ast.Call) -> bool | None:
    """Whether a call makes a layer with a bias. None if that may vary, or if it pads with other than zeros."""
    is_open = any(isinstance(given, ast.Starred) for given in layer.args) or any(not k.arg for k in layer.keywords)
    if is_open or keyword(layer, "padding_mode") or len(layer.args) > (2 if called(layer) == "Linear" else 7):
        return None
    if (bias := keyword(layer, "bias")) is None:
        return True
    return bool(bias.value.value) if isinstance(bias.value, ast.Constant) else None


def _is_divisor(editor: Editor, node: ast.AST) -> bool:
    return any(isinstance(outer.op, ast.Div) for outer in editor.source.around(node, ast.BinOp))


def _computes(source: ast.expr) -> bool:
    return not isinstance(source, ast.Constant)


def _is_store(node: ast.AST) -> TypeGuard[ast.Name]:
    return isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)


def _is_plain(node: ast.AST) -> bool:
    """Whether reading it twice does no harm."""
    return not isinstance(node, (ast.Call, ast.NamedExpr))


def _has_half_weights(values: Iterable[object]) -> bool:
    modules = (value for value in values if isinstance(value, nn.Module))
    return any(weight.dtype in HALF_DTYPES for module in modules for weight in module.parameters())


def _is_half_dtype(value: object) -> bool:
    return isinstance(value, torch.dtype) and value in HALF_DTYPES


def _is_users(callee: object) -> bool:
    """Whether the ops of a function or module have lines of their own."""
    function = type(callee).forward if isinstance(callee, nn.Module) else callee
    return isinstance(function, FunctionType) and frames.owner(function.__code__.co_filename) in ("user", "library")

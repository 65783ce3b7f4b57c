"""Custom autograd Functions: their decorators, and the autocast state that their backward runs in."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from ...model.dtypes import HALVES
from ...model.evidence import Decorator, FunctionCall
from ...model.graph import Node, Scope, position
from ..words import listing
from . import errors
from .dtype_sources import operands
from .facts import MATRIX_OPS, Candidate, CandidateFix, Facts, base, floats, is_half

CHECKS = tuple(
    """
    function-backward-autocast function-wrong-decorator function-wrong-device function-needs-cast-inputs
    function-cast-inputs-idle function-deprecated-decorator function-gradient-dtype
    """.split()
)


@dataclass(slots=True)
class _Use:
    """One call of a Function, with the nodes of its forward and of its backward."""

    call: FunctionCall
    forward: list[Node]
    backward: list[Node]

    @property
    def nodes(self) -> list[Node]:
        return self.forward + self.backward

    @property
    def on_forward(self) -> Decorator | None:
        return self.call.forward.decorator

    @property
    def on_backward(self) -> Decorator | None:
        return self.call.backward.decorator if self.call.backward else None


def check(facts: Facts) -> Iterator[Candidate]:
    for use in _uses(facts):
        for find in (_misdecorated, _backward_state, _demoted, _cast_inputs):
            if candidate := find(facts, use):
                yield candidate
                break
        yield from _advice(facts, use)


def prefer_cast_inputs(facts: Facts, candidates: list[Candidate]) -> None:
    """Where a Function's own arithmetic needs float32, one argument mends its forward and its backward."""
    wanting = {
        candidate.nodes[0]: candidate
        for candidate in candidates
        if candidate.to_try and candidate.to_try.kind == "float32" and candidate.nodes
    }
    for use in _uses(facts) if any(node.call.group for node in wanting) else ():
        is_cast = use.on_forward and use.on_forward.cast_inputs
        if use.call.autocast and use.call.has_ctx and not is_cast and set(HALVES) & set(use.call.dtypes):
            for candidate in (wanting[node] for node in use.nodes if node in wanting):
                candidate.fix = f"Have {use.call.name} run in float32: {_decorators(facts, use, 'float32')}"
                candidate.to_try = CandidateFix("cast_inputs", function=use.call.name)


def _uses(facts: Facts) -> Iterator[_Use]:
    calls = {(call.name, call.first_node): call for call in facts.evidence.functions}
    inside: dict[Scope, list[Node]] = defaultdict(list)
    for node in facts.nodes if calls else ():
        for scope in node.call.scope.lineage() if node.call.scope else ():
            if scope.kind == "function":
                inside[scope].append(node)
    for scope, nodes in inside.items():
        if call := calls.get((scope.name, position(nodes[0]))):
            end = next((i + 1 for i, node in enumerate(nodes) if node.op == f"{call.name}.forward"), len(nodes))
            yield _Use(call, nodes[:end], nodes[end:])


def _decorators(facts: Facts, use: _Use, cast_inputs: str | None = None) -> str:
    device = f'device_type="{facts.settings.rules}"'
    cast_inputs = cast_inputs or (use.on_forward.cast_inputs if use.on_forward else None)
    cast = f", cast_inputs=torch.{cast_inputs}" if cast_inputs else ""
    return (
        f"decorate its forward with `@torch.amp.custom_fwd({device}{cast})`, "
        f"and its backward with `@torch.amp.custom_bwd({device})`."
    )


def _misdecorated(facts: Facts, use: _Use) -> Candidate | None:
    """What can never be meant."""
    call, forward, backward = use.call, use.on_forward, use.on_backward
    name, settings = call.name, facts.settings
    fix = f"To mend {name}, {_decorators(facts, use)}"

    def candidate(check: str, decorator: Decorator, message: str, fix: str = fix) -> Candidate:
        nodes = use.nodes
        to_try = CandidateFix("decorators", function=name) if call.has_ctx else None
        return Candidate(
            check, "warning", message, fix, nodes, decorator.site, covers={n.id for n in nodes}, to_try=to_try
        )

    if forward and forward.name == "custom_bwd":
        message = f"{name}.forward has custom_bwd, which is for backward and reads what custom_fwd would have stored."
        return candidate("function-wrong-decorator", forward, message)
    if backward and backward.name == "custom_fwd":
        message = f"{name}.backward has custom_fwd, which does not turn forward's autocast state on again."
        return candidate("function-wrong-decorator", backward, message)
    if backward and not forward:
        message = f"{name}.backward has custom_bwd, but forward has no custom_fwd to store the state that it reads."
        return candidate("function-wrong-decorator", backward, message)
    if forward and backward and not call.has_ctx:
        return candidate(
            "function-wrong-decorator",
            backward,
            f"{name} has setup_context, so its forward gets no ctx: custom_fwd stores the autocast state on the "
            "first argument, where custom_bwd does not find it.",
            f"Drop setup_context and give forward a ctx, and {_decorators(facts, use)}",
        )
    strays = [d for d in (forward, backward) if d and d.device not in (settings.device, settings.rules)]
    if strays and call.autocast:
        stray = strays[0]
        spelled = f"torch.cuda.amp.{stray.name}, which is for cuda" if stray.deprecated else f"for {stray.device}"
        return candidate(
            "function-wrong-device",
            stray,
            f"{name}'s {'decorators are' if len(strays) > 1 else stray.name + ' is'} {spelled}, but autocast is on for "
            f"{settings.rules}, so {'they do' if len(strays) > 1 else 'it does'} nothing.",
            fix + errors.rules_hint(facts, stray.device),
        )
    return None


def _backward_state(facts: Facts, use: _Use) -> Candidate | None:
    """Backward runs with autocast off unless custom_bwd turns it on. That matters only if something comes of it."""
    call, failed = use.call, facts.failed
    casts_inputs = use.on_forward and use.on_forward.cast_inputs
    if not (call.autocast and call.backward and failed and facts.failure) or use.on_backward or casts_inputs:
        return None
    if failed not in use.backward or failed.autocast or not errors.is_of_dtypes(facts.failure):
        return None
    if not _mixes_dtypes(failed):
        return None
    lacks = "has no custom_bwd" if use.on_forward else "has no custom_fwd and custom_bwd"
    fix = f"Let backward run in forward's autocast state: {_decorators(facts, use)}"
    to_try = CandidateFix("decorators", function=call.name)
    if base(failed) not in MATRIX_OPS and not any(n.listed for n in use.forward):
        fix = f"Give forward and backward one dtype: {_decorators(facts, use, 'float32')}"
        to_try.kind = "cast_inputs"
    return Candidate(
        "function-backward-autocast",
        "error",
        f"{call.name}.forward ran under {call.autocast} autocast, and its backward runs with autocast off because it "
        f"{lacks}: {failed.call.name} got {operands(facts, failed)}.",
        fix,
        [failed, *use.nodes],
        call.backward.around(failed.call.site),
        covers={failed.id},
        to_try=to_try if call.has_ctx else None,
        tells_of_failure=True,
    )


def _mixes_dtypes(node: Node) -> bool:
    return len({value.dtype for value in floats(node.inputs)} - {"float64"}) > 1


def _demoted(facts: Facts, use: _Use) -> Candidate | None:
    """Without custom_bwd, backward takes the state at the call of backward, even after a forward in float32."""
    call, decorator = use.call, use.on_forward
    demoted = [n for n in use.backward if n.policy == "lower_precision" and n.kind == "op" and is_half(n)]
    if use.on_backward or not (demoted and call.backward and decorator and decorator.cast_inputs == "float32"):
        return None
    return Candidate(
        "function-backward-autocast",
        "warning",
        f"{call.name}.forward runs in float32, but its backward has no custom_bwd and is called inside an autocast "
        f"region, so {demoted[0].call.name} runs in {demoted[0].outputs[0].dtype}.",
        f"Let backward run in forward's autocast state: {_decorators(facts, use)}",
        demoted,
        call.backward.around(demoted[0].call.site),
        covers={node.id for node in use.backward},
        to_try=CandidateFix("decorators", function=call.name),
        tells_of_failure=True,
    )


def _cast_inputs(facts: Facts, use: _Use) -> Candidate | None:
    call, decorator = use.call, use.on_forward
    halves = [dtype for dtype in call.dtypes if dtype in HALVES]
    wanted = decorator.cast_inputs if decorator else None
    if decorator and wanted and not call.autocast and any(dtype != wanted for dtype in halves):
        return Candidate(
            "function-cast-inputs-idle",
            "warning" if facts.uses_autocast else "note",
            f"{call.name} asks for {wanted} inputs but got {listing(halves)}: cast_inputs acts only while autocast "
            f"is on, and it is off where {call.name} is applied.",
            f"Convert the inputs of {call.name} to {wanted} yourself.",
            use.nodes,
            call.site or decorator.site,
            covers={node.id for node in use.nodes},
        )
    failed, failure = facts.failed, facts.failure
    if not (call.autocast and failed and failure and errors.is_of_dtypes(failure)) or failed not in use.nodes:
        return None
    if wanted and _mixes_dtypes(failed):
        return Candidate(
            "function-cast-inputs-idle",
            "error",
            f"{failed.call.name} got {operands(facts, failed)}. cast_inputs turns autocast off inside "
            f"{call.name}, and converts only tensors that are its arguments, alone or in lists, tuples and dicts.",
            f"Pass the other tensor as an argument, or convert it to {wanted}.",
            [failed, *use.nodes],
            covers={failed.id},
        )
    if wanted or not halves or any(value.dtype == "float64" for value in failed.inputs):
        return None
    return Candidate(
        "function-needs-cast-inputs",
        "error",
        f"Autocast hands {call.name} its inputs as they come, {listing([d for d in call.dtypes if 'float' in d])}, "
        f"and {failed.call.name} cannot take that. {errors.quoted(failure)}.",
        f"Have them cast to float32, which also turns autocast off inside: {_decorators(facts, use, 'float32')}",
        [failed, *use.nodes],
        failure.site,
        covers={failed.id},
        to_try=CandidateFix("cast_inputs", function=call.name) if call.has_ctx else None,
        tells_of_failure=True,
    )


def _advice(facts: Facts, use: _Use) -> Iterator[Candidate]:
    name = use.call.name
    for decorator in (use.on_forward, use.on_backward):
        if decorator and decorator.deprecated:
            message = f"{name} uses torch.cuda.amp.{decorator.name}, which is deprecated."
            fix = f'@torch.amp.{decorator.name}(device_type="cuda")'
            yield Candidate(
                "function-deprecated-decorator", "note", message, f"Write `{fix}`.", use.forward, decorator.site
            )
            break
    if use.on_forward and not use.on_backward and use.call.backward and use.call.autocast:
        message = (
            f"{name} has custom_fwd and no custom_bwd. Nothing comes of it here, but backward ignores forward's "
            "autocast state."
        )
        fix = f"To be safe, {_decorators(facts, use)}"
        yield Candidate("function-backward-autocast", "note", message, fix, use.nodes, use.call.backward.site)
    boundary = next((node for node in use.backward if node.op == f"{name}.backward"), None)
    for cast in facts.readers(boundary) if boundary else ():
        # A later step may hand the same gradient on, and cast it for an input of its own.
        if boundary and cast.reason == "autograd" and cast.forward_id in (None, boundary.forward_id):
            yield Candidate(
                "function-gradient-dtype",
                "note",
                f"{name}.backward returns a {cast.inputs[0].dtype} gradient for a {cast.outputs[0].dtype} input. "
                "That is harmless: the engine casts each gradient to its input's dtype.",
                "",
                [boundary, cast],
                use.call.backward.site if use.call.backward else None,
            )

"""Says why a call and its ops split or stayed whole, and why modes differ."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ...analysis.call_nodes import CallNodes
from ...analysis.casts import listed_clause, listed_name
from ...model.decomposition import Step, Why, short_name
from ...model.graph import Node
from ...model.recording import ID_PREFIXES, Settings
from ...runtime.internals.dispatcher import DispatchKey
from ...runtime.internals.ops import Op, schema_of
from .registry import COMPOSITE, Registry, defined_at, op_of, qualified_name, tracing_kernel
from .routes import ReplayedCall

_CAST_ORIGINS = {
    "custom_fwd": "The cast of custom_fwd(cast_inputs=...).",
    "autograd": "Autograd casts a gradient to the dtype of its tensor.",
}


def of_call(call: CallNodes, steps: list[Step], replay: ReplayedCall, registry: Registry) -> Why:
    head = call.head
    name = head.call.name
    if call.boundary:
        if op := op_of(head):
            return registry.why(op)
        if head.op.startswith("higher_order."):
            return Why(f"{name} is a higher-order op: it stays whole, with the functions that it was given.")
        if head.op.endswith((".forward", ".backward")):
            return Why(f"{name} is an autograd Function, not an operator: a backend gets the ops that it calls.")
    works = [step for step in steps if step.mark != "autocast" or step.kind != "cast"]
    works = [step for step in works if step.op != "aten.detach.default"] or works  # Autograd saves results by it.
    entries = list(dict.fromkeys(step.via[0] if step.via else short_name(step.op) for step in works))
    composites = {op.base: op for op in reversed(replay.composites.values())}
    if len(entries) == 1 and entries[0] in composites:
        return registry.why(composites[entries[0]])
    if len(works) == 1:
        return works[0].why
    split = ", ".join(entry for entry in entries if entry in composites)
    because = f" A {COMPOSITE} kernel splits {split}." if split else ""
    return Why(f"{name} calls {', '.join(entries) or 'no op'}.{because}")


def of_step(node: Node, via: tuple[str, ...], registry: Registry) -> Why:
    op = op_of(node)
    if op is None and node.error:
        return Why(f"{node.call.name} raised before it reached a kernel.")
    if op is None and node.kind == "opaque":
        return Why("Its kernel cannot be seen.")
    if op is None:
        return Why(f"{node.op} is not an operator, so no table applies to it. The AOT stages have its ops.")
    if node.reason == "autocast" and node.kind == "cast":
        origin = f"Autocast's cast for {listed_name(node)}."
    else:
        path = f"From {' › '.join(via)}." if via and via != (op.base,) else ""
        origin = _CAST_ORIGINS.get(node.reason or "", path)
    why = registry.why(op)
    return why._replace(text=f"{origin} {why.text}".strip())


def of_autocast(call: CallNodes, settings: Settings) -> str:
    nodes, name = call.forward, call.head.call.name
    said = dict.fromkeys(f"{listed_clause(node, settings.rules)}." for node in nodes if node.listed)
    if call.boundary and any(node.reason == "custom_fwd" for node in nodes):
        return " ".join([f"custom_fwd casts the inputs of {name} and turns autocast off within it.", *said])
    if said or not _is_eager(call):
        return " ".join(said)
    return f"Autocast leaves {name} alone." if any(node.autocast for node in nodes) else "Autocast is off here."


def of_differences(ops: list[Op], replay: ReplayedCall, registry: Registry) -> Iterator[Why]:
    traced = [route for route in replay.routes if route.tracer == "aot" and not route.error]
    kept = {step.op for route in traced for step in route.steps}
    first = next(iter(replay.composites.values()), None)
    if first:
        yield Why(
            f"In train and no_grad, {qualified_name(first)} splits at autograd's dispatch key. inference_mode skips "
            "that key, so a dispatch mode or tensor subclass gets it whole, and it splits at the backend's key."
        )
    for op in ops if traced else ():
        name, splits = qualified_name(op), registry.splits(op)
        kernel = tracing_kernel(op) or op.overload.py_kernels.get(DispatchKey.CompositeImplicitAutograd)
        if rule := next((rule for rule in reversed(replay.rules) if op.overload in rule.ops), None):
            effect = f"traces your function in place of {name}" if rule.impl else f"keeps {name} whole"
            yield Why(f"Under ampexplore.{rule}, AOTAutograd {effect}.", defined_at(rule.impl))
            if splits:
                return  # The ops after it are its parts.
        elif op.name in kept:
            if splits:
                yield Why(f"AOTAutograd keeps {name} whole here, though eager splits it.", defined_at(kernel))
        elif kernel:
            text = f"While AOTAutograd traces, a kernel in the Python dispatcher replaces {name}."
            yield Why(text, defined_at(kernel))
        elif op is first and not any(slot.alias_info for slot in schema_of(op.overload).arguments):
            yield Why(f"AOTAutograd splits {name} by the same kernel. ampexplore.preserve keeps it whole.")
        elif op.composite and not splits:
            yield Why(
                f"AOTAutograd splits {name} by its {COMPOSITE} kernel, though it has a {registry.backend} kernel: "
                "functionalization opens every op that may write or alias an argument, declared or not."
            )
        elif op.writes and not splits:
            yield Why(f"AOTAutograd replaces {name} with its functional form.")


def remarks(call: CallNodes, replay: ReplayedCall) -> Iterator[str]:
    if not _is_eager(call):
        yield "No eager call is linked to this node, so the tree is that of the node alone."
    ran = _work(call.forward)
    eager = [route for route in replay.routes if route.tracer == "eager" and not route.error]
    if eager and not call.boundary and all(ran != _work(route.steps) for route in eager):
        yield "Replayed alone on fake tensors, this call takes another path than it did here, so its modes may mislead."
    for node in (*call.forward, *call.backward):
        if node.error:
            yield f"{node.short_op} raised {node.error}"
        if node.may_differ:
            yield node.may_differ


def _work(steps: Iterable[Node | Step]) -> list[str]:
    return [step.op for step in steps if step.kind == "op" and step.op != "aten.detach_.default"]


def _is_eager(call: CallNodes) -> bool:
    return call.head.id.startswith(ID_PREFIXES["eager"])

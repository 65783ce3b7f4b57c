"""Sums whose terms are too small for the half-precision number that they are added to."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ...model.deviation import Deviation
from ...model.dtypes import spacing
from ...model.finding import Trial
from ...model.graph import GRADIENT_STORE, Node, Value
from ...model.op_names import ADD_TO_FIRST
from ...model.thresholds import MENDED
from .. import verdict
from ..decisions import is_half_sum_of_cpu
from ..words import figure, listing, percent
from .facts import Candidate, CandidateFix, Facts, base, in_float32, in_place, is_half

CHECKS = ("accumulation-stalls",)

_LEAST_TERMS = 8
_LONG = 32
_CACHE_OFF = "The uses of one cached weight share a half-precision gradient, so give the region `cache_enabled=False`."


def _of_cpu_kernels(facts: Facts) -> Iterator[Candidate]:
    """A note on the gradient that has lost most in one of `HALF_SUMS_OF_CPU`.

    The judge allows such an error if it goes when the kernel sums in float32. It is real all the same.
    """
    mixed = facts.diagnosis.mixed
    if mixed is None or not mixed.deviations:
        return
    kernel_of: dict[str, Node] = {}
    for node in facts.nodes:
        if is_half_sum_of_cpu(facts.recording, node):
            kernel_of.update(dict.fromkeys(_weights_of(facts, node), node))
    allowed = (found for found in mixed.of_kind("gradient") if not (found.is_off or found.is_noise))
    spoilt = [found for found in allowed if found.name in kernel_of]
    worst = max(spoilt, key=lambda found: found.error, default=None)
    if worst is None or worst.error <= verdict.allowance("gradient", facts.format, 0, worst.spread):
        return
    node = kernel_of[worst.name]
    if _is_of_embedding(node):
        what, remedy = "embedding sums the gradient of its weight", "keep the table in float32"
    else:
        what, remedy = "layer_norm sums the gradients of its weight and bias", "give the norm a float32 input"
    yield Candidate(
        CHECKS[0],
        "note",
        f"The CPU's {what} in {node.inputs[0].dtype}, row by row, so that of {worst.name} is "
        f"{percent(worst.error)} away from float32's. CUDA's kernel sums in float32.",
        f"To train on the CPU, {remedy}. To see what a GPU does, capture with rules='cuda'.",
        [node],
        weight=math.inf,
    )


def _is_of_embedding(kernel: Node) -> bool:
    return kernel.short_op == "embedding_dense_backward"


def _weights_of(facts: Facts, kernel: Node) -> list[str]:
    """The names of the parameters whose gradients a kernel sums. An embedding's backward is not given its table."""
    operands = kernel.inputs[2:]
    if _is_of_embedding(kernel) and kernel.forward_id:
        operands = facts.by_id[kernel.forward_id].inputs[:1]
    return [value.name for value in operands if value.role == "parameter"]


def terms(facts: Facts, node: Node) -> Iterator[tuple[Value, float]]:
    """For each result of an addition, the total that it adds to and the usual size of what is added."""
    count, name, scalars = len(node.outputs), base(node), facts.scalars(node)
    for index in range(count):
        total, *others = node.inputs[index::count]
        sizes = [value.typical or 0 for value in others]
        if name in ("add", "sub"):
            term = sizes[0] if sizes else abs(scalars.get("other", scalars.get("scalar", 0)))
            yield total, term * abs(scalars.get("alpha", 1))
        elif name == "lerp" and "weight" in scalars:
            both_positive = min(total.low or 0, others[0].low or 0) > 0
            gap = abs(sizes[0] - (total.typical or 0)) if both_positive else max(sizes[0], total.typical or 0)
            yield total, gap * scalars["weight"]
        elif len(sizes) == 2 and sizes[1] and name != "lerp" and (scalars or count == 1):
            term = sizes[0] * sizes[1] if name == "addcmul" else sizes[0] / sizes[1]
            yield total, term * abs(scalars.get("value", 1))


def is_lost(node: Node, total: Value, term: float) -> bool:
    return term <= spacing(total.typical or 0, node.outputs[0].dtype) / 2


def adders(facts: Facts) -> Iterator[Node]:
    return (node for node in facts.nodes if is_half(node) and node.inputs and base(node) in ADD_TO_FIRST)


def check(facts: Facts) -> Iterator[Candidate]:
    yield from _of_cpu_kernels(facts)
    yield from _of_earlier_gradients(facts)
    yield from _of_chains(facts)


def _of_earlier_gradients(facts: Facts) -> Iterator[Candidate]:
    """A half-precision `.grad` that earlier backward passes have made so large that this one's is lost.

    One weight may well get next to nothing from one batch. So it is a warning only if that holds for most.
    """
    stores = {node.id for node in adders(facts) if node.call.name == GRADIENT_STORE and node.id in facts.states}
    lost = [update for update in facts.evidence.lost_updates or () if update.node_id in stores]
    if not lost:
        return
    nodes = [facts.by_id[update.node_id] for update in lost]
    first, dtype = lost[0], nodes[0].outputs[0].dtype
    yield Candidate(
        CHECKS[0],
        "warning" if 2 * len(lost) > len(stores) else "note",
        f"Most of what this backward adds to {listing([node.outputs[0].name or 'a gradient' for node in nodes])} is "
        f"lost. Earlier passes have left about {figure(first.size)} there, where {dtype} numbers are "
        f"{figure(spacing(first.size, dtype))} apart, and this one adds about {figure(first.step)}.",
        "Keep the weights in float32, so that their gradients are summed in float32. If these gradients were not "
        "meant to add up, call `zero_grad()`.",
        nodes,
        covers={node.id for node in nodes},
    )


def _of_chains(facts: Facts) -> Iterator[Candidate]:
    """Terms may rightly be too small to count, as a series' last are. Together they must amount to something."""
    chain_of: dict[str, list[tuple[Node, float]]] = {}
    chains = []
    for node in adders(facts):
        for total, term in terms(facts, node) if len(node.outputs) == 1 else ():
            earlier = next((v for v in node.inputs[:2] if v.producer in chain_of), None)
            if earlier is not None and earlier is not total and base(node) == "add":
                total, term = earlier, total.typical or 0
            chain = chain_of.pop(earlier.producer or "") if earlier else []
            if not chain:
                chains.append(chain)
            chain.append((node, term if is_lost(node, total, term) else 0.0))
            chain_of[node.id] = chain
    for chain in chains:
        stalled, result = [node for node, lost in chain if lost], chain[-1][0].outputs[0]
        lost, total_size = sum(lost for _, lost in chain), result.typical or 0
        signed = any((value.low or 0) < 0 < (value.high or 0) for node in stalled[:1] for value in node.inputs)
        if len(stalled) >= _LEAST_TERMS and lost / (len(stalled) ** 0.5 if signed else 1) > 0.05 * total_size > 0:
            node = stalled[0]
            by_engine = node.call.phase == "backward" and not node.call.group
            yield Candidate(
                "accumulation-stalls",
                "warning",
                f"{'Autograd sums a gradient' if by_engine else 'A sum is kept'} in {result.dtype}, whose numbers are "
                f"{figure(spacing(total_size, result.dtype))} apart at {figure(total_size)}: {len(stalled):,} of its "
                f"{len(chain):,} terms are too small to change it.",
                _for_autograd(facts, chain[-1][0]) if by_engine else "Keep the total in float32.",
                stalled,
                covers={i for other, _ in chain for i in (other.id, *other.reads)},
                to_try=None if by_engine else _widened(facts, [other for other, _ in chain]),
                if_harmed="error",
                if_unharmed=None if facts.states.get(node.id) or by_engine else "note",
            )
        elif len(chain) >= _LONG:
            yield from _drifting(facts, [node for node, _ in chain])


def _for_autograd(facts: Facts, last: Node) -> str:
    """The advice for a sum of gradients that autograd makes."""
    is_cached = any(node.reused for node in facts.nodes) and last.call.name != GRADIENT_STORE
    return _CACHE_OFF if is_cached else "Keep the tensor in float32, so that its gradient is summed in float32."


def _widened(facts: Facts, chain: list[Node]) -> CandidateFix:
    """A total that is written in place has the dtype of the call that made it."""
    maker = facts.maker(chain[0].inputs[0]) if in_place(chain[0]) else None
    return in_float32([*chain, *filter(None, [maker])])


def _stands_out(gradient: Deviation, run: Trial) -> bool:
    """Whether every other gradient has far less error."""
    others = (found for found in run.of_kind("gradient") if found is not gradient and not found.is_noise)
    return all(found.error <= MENDED * gradient.error for found in others)


def _drifting(facts: Facts, chain: list[Node]) -> Iterator[Candidate]:
    """A long sum whose terms all count, and whose roundings have spoilt one gradient."""
    mixed, last = facts.diagnosis.mixed, chain[-1]
    results = mixed.off if mixed and last.call.phase == "backward" else []
    off = {found.name: found for found in results if found.kind == "gradient" and not found.mismatch}
    together = next((found for found in results if found.kind == "gradients" and not found.mismatch), None)
    if mixed and together and not off:
        # One gradient has a wider allowance than all together, so it can spoil those while it is within its own.
        spoilers = (
            found for found in mixed.of_kind("gradient") if found.error >= together.error and not found.is_noise
        )
        off = dict.fromkeys((found.name for found in spoilers if _stands_out(found, mixed)), together)
    onward = (last, *facts.downstream(last, lambda node: node.kind != "op")) if off else ()
    names = [node.outputs[0].name.removesuffix(".grad") for node in onward if node.call.name == GRADIENT_STORE]
    if mixed and (name := next((name for name in names if name in off), None)):
        by_engine = not last.call.group
        fix = _for_autograd(facts, last) if by_engine else "Keep the total in float32, and convert it at the end."
        yield Candidate(
            "accumulation-stalls",
            "warning",
            f"A gradient is summed in {last.outputs[0].dtype}, and rounded after each of {len(chain):,} terms. "
            f"So {verdict.described(off[name])}.",
            fix,
            [last],
            covers={node.id for node in chain},
            to_try=None if by_engine else _widened(facts, chain),
        )

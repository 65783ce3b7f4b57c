"""Autocast's state: regions for another device, backward inside one, the weight cache, recomputation."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from ...model.evidence import Region
from ...model.graph import Node, position
from ..casts import autocast_state, label
from ..words import listing, percent
from . import errors
from .facts import MATRIX_OPS, Candidate, CandidateFix, Facts, base, is_half

CHECKS = (
    "autocast-wrong-device",
    "backward-inside-autocast",
    "stale-weight-cache",
    "checkpoint-weight-cache",
    "recompute-differs",
)


def check(facts: Facts) -> Iterator[Candidate]:
    yield from _other_device(facts)
    yield from _backward_inside(facts)
    yield from _stale_cache(facts)
    yield from _checkpoint_cache(facts) or _recomputation(facts)


def _other_device(facts: Facts) -> Iterator[Candidate]:
    settings = facts.settings
    for region in facts.evidence.regions:
        if region.device in (settings.device, settings.rules):
            continue
        inside = facts.nodes[region.first_node : region.end_node]
        if any((node.device or "").startswith(region.device) for node in inside):
            continue
        if affected := [node for node in inside if _defies(region, node)]:
            dtypes = listing([n.outputs[0].dtype for n in affected if n.outputs] or ["the dtype it is given"])
            effect = "nothing is cast" if region.enabled else "autocast stays on"
            outcome = f"{effect}, and {affected[0].call.name} runs in {dtypes}"
            yield Candidate(
                "autocast-wrong-device",
                "warning",
                f"This region is for {region.device} and the tensors are on {settings.rules}, so {outcome}.",
                "Give `torch.autocast` the `device.type` of a tensor that it is meant for."
                + errors.rules_hint(facts, region.device),
                affected,
                region.site,
                covers={node.id for node in inside},
                if_harmed=None if region.enabled else "error",
            )


def _defies(region: Region, node: Node) -> bool:
    if region.enabled:
        return node.autocast is None and base(node) in MATRIX_OPS
    return node.policy == "lower_precision" and node.kind == "op"


def _is_only_ours(facts: Facts, at: int) -> bool:
    """Whether the code has left its own regions by then, and is still in the one that `capture` opened."""
    ends = [region.end_node for region in facts.evidence.regions if region.enabled and region.first_node <= at]
    return facts.settings.autocast and bool(ends) and all(end is not None and end <= at for end in ends)


def _backward_inside(facts: Facts) -> Iterator[Candidate]:
    """Built-in backward ops follow the state at the call of backward, whatever their forward ran in."""
    inside = [n for n in facts.nodes if n.call.phase == "backward" and n.autocast and not n.call.group and n.forward_id]
    if not inside:
        return
    demoted = [
        node
        for node in inside
        if node.policy == "lower_precision" and is_half(node)
        if (forward := facts.by_id[node.forward_id or ""]).outputs and forward.outputs[0].dtype != node.outputs[0].dtype
    ]
    first = (demoted or inside)[0]
    calls = [
        event.site for event in facts.evidence.events if event.kind == "backward" and event.position <= position(first)
    ]
    site = calls[-1] if calls else None
    fix = "Call backward after the region has ended."
    inside_what = "Backward is called inside the autocast region"
    if site and _is_only_ours(facts, position(first)):
        inside_what += " that capture puts around the whole call"
        fix = "Pass autocast=False, since the code opens and leaves a region of its own."
    if not demoted:
        message = (
            f"{inside_what}. That changes no matrix op here, but it would "
            "differentiate any float32 block in half precision."
        )
        yield Candidate("backward-inside-autocast", "note", message, fix, inside[:1], site)
        return
    forward, calls_demoted = facts.by_id[first.forward_id or ""], {node.call for node in demoted}
    yield Candidate(
        "backward-inside-autocast",
        "warning",
        f"{inside_what}, so {facts.at(forward)}, which ran in "
        f"{forward.outputs[0].dtype}, is differentiated in {first.outputs[0].dtype}.",
        fix,
        demoted,
        site,
        covers={node.id for node in inside if node.call in calls_demoted},
        to_try=CandidateFix("backward_outside") if facts.settings.backward_in_autocast and not site else None,
    )


def _stale_cache(facts: Facts) -> Iterator[Candidate]:
    for stale in facts.evidence.stale_casts:
        node, cast = facts.by_id[stale.node_id], facts.by_id[stale.cast_id]
        write = facts.by_id.get(stale.write_id or "")
        change = f"is overwritten by {facts.at(write)}" if write else "is given new data"
        yield Candidate(
            "stale-weight-cache",
            "error",
            f"{label(cast.inputs[0], facts.recording)} {change} inside an autocast region, and {facts.at(node)} "
            f"goes on with the cached {cast.outputs[0].dtype} cast of the old values, {percent(stale.distance)} away.",
            "Leave the region before the weights change, or call `torch.clear_autocast_cache()` after each change.",
            [node, *filter(None, [write]), cast],
            write.call.site if write else None,
        )


def _checkpoint_cache(facts: Facts) -> list[Candidate]:
    """Forward takes a weight's cast from the cache; the recomputation, in a new region, makes it again."""
    failure = facts.failure
    if not failure or failure.phase == "forward":
        return []
    # Selective checkpointing fails within the recomputation. The plain kind compares the two passes afterwards.
    if failure.phase != "recompute" and "checkpoint" not in (failure.kind + failure.message).lower():
        return []
    hits = [node for node in facts.nodes if node.reused and node.call.phase == "forward"]
    here = [hit for hit in hits if hit.call.site == failure.site]
    # Torch 2.11 words a cast that it has not stored as a second backward.
    is_first_backward = sum(event.kind == "backward" for event in facts.evidence.events) == 1
    signs = ["_to_copy", "different number"] + (["an extra time"] if here and is_first_backward else [])
    if not hits or not any(sign in failure.message for sign in signs):
        return []
    node = here[0] if here else hits[-1]
    weight = label(facts.by_id[node.reused[0]].inputs[0], facts.recording)
    candidate = Candidate(
        "checkpoint-weight-cache",
        "error",
        f"{node.call.name} took the cast of {weight} from autocast's cache in forward, and casts it anew when it is "
        f"recomputed, so the two passes run different ops. {errors.quoted(failure)}.",
        "Give the region around the checkpoint `cache_enabled=False`.",
        [node, *filter(None, [facts.failed])],
        covers={facts.failure_id},
        tells_of_failure=True,
    )
    return [candidate]


def _recomputation(facts: Facts) -> Iterator[Candidate]:
    """Compares each recomputed matrix op with those of the same place and shape in forward."""
    again = [n for n in facts.nodes if n.call.phase == "recompute" and n.kind == "op" and n.outputs]
    if not again:
        return
    firsts: dict[object, list[Node]] = defaultdict(list)
    for node in facts.nodes:
        if node.call.phase == "forward" and node.kind == "op" and node.outputs:
            for key in _keys(node):
                firsts[key].append(node)
    for node in again:
        twins = next((firsts[key] for key in _keys(node) if key in firsts), [])
        now = node.outputs[0].dtype
        if twins and all(twin.outputs[0].dtype != now for twin in twins):
            twin, owner = twins[0], node.call.group
            before, after = autocast_state(twin), autocast_state(node)
            method = next((call.backward for call in facts.evidence.functions if call.name == owner), None)
            crashed = facts.failure is not None and facts.failure.phase != "forward"
            fix = "Open the region inside the checkpointed function, or set the dtype the same way in both passes."
            if method:
                fix = (
                    f"Give {owner} custom_fwd and custom_bwd, or use torch.utils.checkpoint, which restores the state."
                )
            yield Candidate(
                "recompute-differs",
                "warning",
                f"{node.call.name} gave {twin.outputs[0].dtype} in forward, {before}, and gives {now} when it is "
                f"recomputed, {after}. The gradients are not those of the function that ran.",
                fix,
                [node, twin],
                method.around(node.call.site) if method else None,
                covers={other.id for other in (*again, *twins)} | ({facts.failure_id} if crashed else set()),
            )
            return


def _keys(node: Node) -> Iterator[object]:
    shape, function = node.outputs[0].shape, node.call.function
    yield node.op, shape, node.call.site, node.call.module
    if function and base(node) in MATRIX_OPS:
        yield node.op, shape, function

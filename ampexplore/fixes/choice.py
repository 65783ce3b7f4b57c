"""Which edits to try for which kind of finding, the likeliest first."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import suppress

from ..analysis.checks import errors
from ..analysis.checks.facts import Candidate, Facts
from ..model.evidence import FunctionCall
from ..model.graph import Node, Site
from . import conversions, decorators, float32, regions, scaler, stable
from .editor import CannotEdit, Editor
from .source import Proposal

_MISMATCHES = frozenset("dtype-mismatch half-outside-autocast float64-operand in-place-or-out".split())
_OF_FORMULAS = frozenset("overflow underflow rounded-to-singularity ruinous-rounding nonfinite banned-op".split())
_OF_ROUNDING = _OF_FORMULAS | frozenset(
    """
    eps-lost cancellation positions-in-half upcast-undone accumulation-stalls no-half-kernel constant-out-of-range
    precision-exception rounding-decides-choice
    """.split()
)
_OF_STATE = frozenset(
    """
    autocast-wrong-device backward-inside-autocast stale-weight-cache checkpoint-weight-cache recompute-differs
    clip-before-unscale step-without-unscale scaler-order anomaly-mode-with-scaler compile-backward-autocast
    """.split()
)


def has_edits(candidate: Candidate) -> bool:
    """Whether any edit of a line is known for a finding. A bad input or a setting of the capture has none."""
    if candidate.to_try and candidate.to_try.kind == "backward_outside":
        return False
    return candidate.check in _MISMATCHES | _OF_ROUNDING | _OF_STATE or candidate.check.startswith("function-")


def depends_on_values(candidate: Candidate) -> bool:
    """Whether a patch that mends a finding on this batch could fail on another."""
    return candidate.check in _OF_ROUNDING - {"banned-op", "no-half-kernel"}


def files_for(facts: Facts, candidate: Candidate, site: Site) -> list[str]:
    """The files that an edit may change."""
    sites = [site, *(node.call.site for node in nodes_to_widen(facts, candidate))]
    return [other.file for other in sites if other]


def nodes_to_widen(facts: Facts, candidate: Candidate) -> list[Node]:
    culprit, fix = facts.diagnosis.culprit, candidate.to_try
    if fix and fix.nodes:
        return [facts.by_id[node_id] for node_id in fix.nodes]
    if culprit and not set(culprit.nodes).isdisjoint(node.id for node in candidate.nodes):
        return [facts.by_id[node_id] for node_id in culprit.nodes]
    return candidate.nodes[:1]


def proposals(editors: dict[str, Editor], facts: Facts, candidate: Candidate, site: Site) -> Iterator[Proposal]:
    try:
        for family in _families(editors, facts, candidate, site):
            with suppress(CannotEdit):
                yield from family
    except Exception as error:  # Python has much syntax, and the diagnosis must not be lost for want of a patch.
        warnings.warn(f"ampexplore could not make a patch for {facts.place(site)}: {error!r}", stacklevel=2)


def _families(editors: dict[str, Editor], facts: Facts, found: Candidate, site: Site) -> Iterator[Iterator[Proposal]]:
    editor, line, check, nodes, rules = editors[site.file], site.line, found.check, found.nodes, facts.settings.rules
    casts_inputs = found.to_try is not None and found.to_try.kind == "cast_inputs"
    is_of_decorators = casts_inputs or check.startswith("function-") or check == "recompute-differs"
    if is_of_decorators and (call := _function(facts, found)):
        yield decorators.proposals(editor, call, rules, casts_inputs)
    if check == "anomaly-mode-with-scaler":
        yield scaler.anomalies_allowed(editor)
    if check == "scaler-order":
        yield scaler.missing_call(editor, facts, line)
    if check == "compile-backward-autocast" and facts.diagnosis.backward_setting_helps:
        yield regions.compiled_backward(editor)
    if (culprit := facts.diagnosis.culprit) and culprit.site == site:
        yield conversions.limits_of_float32(editor, line)
    if not nodes:
        return
    forward = facts.by_id.get(nodes[0].forward_id or "")
    if check in _MISMATCHES and forward and errors.is_torchs_derivative(nodes[0]):
        yield float32.proposals(editors, facts, [forward], [forward])
    elif check in _MISMATCHES or (check == "function-cast-inputs-idle" and nodes[0] is facts.failed):
        yield conversions.operands(editor, line, nodes[0])
    elif check == "function-cast-inputs-idle" and (call := _function(facts, found)):
        yield conversions.inputs_of(editor, line, call)
    elif check == "constant-out-of-range":
        yield conversions.constant(editor, facts, nodes)
    elif check == "autocast-wrong-device":
        yield regions.device(editor, line, rules)
    elif check == "backward-inside-autocast":
        yield regions.backward_outside(editor, facts, line)
    elif check == "stale-weight-cache":
        yield regions.cache_cleared(editor, facts, line, nodes)
    elif check == "clip-before-unscale":
        yield scaler.unscale_first(editor, facts, line, nodes[0])
    elif check == "step-without-unscale":
        yield scaler.step_by_scaler(editor, facts, line)
    if check in ("checkpoint-weight-cache", "stale-weight-cache", "accumulation-stalls") and not found.to_try:
        yield regions.cache_off(editors, facts, nodes[0])
    if check in _OF_FORMULAS:
        for other in dict.fromkeys([site, *(node.call.site for node in nodes[:4])]):
            if other and other.file == site.file:
                yield stable.proposals(editor, other.line)
    if check in _OF_ROUNDING and not (found.to_try and found.to_try.kind == "loss_scale"):
        yield float32.proposals(editors, facts, nodes_to_widen(facts, found), nodes[:1])


def _function(facts: Facts, candidate: Candidate) -> FunctionCall | None:
    name = (candidate.to_try and candidate.to_try.function) or next((n.call.group for n in candidate.nodes), None)
    return next((call for call in facts.evidence.functions if call.name == name), None)

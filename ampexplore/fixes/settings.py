"""Tries the cures that are no line of code: another format, float32 weights, converted inputs."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ..analysis import verdict
from ..analysis.checks.facts import Candidate, Facts, floats, in_place
from ..diagnose.examination import Examination
from ..diagnose.reruns import Reruns
from ..diagnose.results import ending_of
from ..errors import NoRoom
from ..model.dtypes import HALVES
from ..model.finding import Cure, Trial
from ..model.setting import Setting
from ..rerun.plan import SitePlan
from ..rerun.widening import AllInBfloat16, AllInFloat32
from ..runtime.internals import frames
from ..runtime.internals.compat import HALF_DTYPES
from ..runtime.internals.hook_points import hook
from ..runtime.program.program import Program
from . import choice
from .inputs import Inputs
from .margin import Outcome, margin_of_inputs
from .stored import StoredInFloat32

_OF_RANGE = frozenset(
    """
    overflow underflow gradient-underflow eps-lost constant-out-of-range rounded-to-singularity nonfinite
    ruinous-rounding
    """.split()
)
_OF_STORAGE = frozenset(["update-rounds-away", "scaler-half-parameters"])


class _Option(NamedTuple):
    """A setting, with what a run needs to have it: a change of the program, and a format for its calls."""

    setting: Setting
    change: Callable[[Program], Program] = lambda program: program
    default: Callable[[], AllInFloat32 | None] = lambda: None


def add_cure(examination: Examination, facts: Facts, found: Candidate) -> None:
    """Note the first setting that cures a finding, unless a loss scale or the like has been seen to."""
    diagnosis, reruns = examination.diagnosis, examination.reruns
    if diagnosis.mixed is None or diagnosis.float32 is None or not diagnosis.float32.sound:
        return
    tried = diagnosis.trials.get(found.nodes[0].id) if found.nodes else None
    if tried and found.to_try and found.to_try.kind != "float32" and verdict.helps(diagnosis.mixed, tried):
        return
    for option in _options(reruns.program, facts, found):
        with suppress(NoRoom):  # Then it is no cure on this device.
            trial = _trial(reruns, facts, option, found)
            if _cures(diagnosis.mixed, trial, option.setting, found):
                cure = diagnosis.cures[found.key] = Cure(option.setting, trial)
                if choice.depends_on_values(found):
                    check = partial(_on_other_inputs, reruns, facts, option, found)
                    cure.margin = margin_of_inputs(reruns.program, check)
                return


def _options(program: Program, facts: Facts, found: Candidate) -> Iterator[_Option]:
    """The cheapest for the user first."""
    if found.check == "anomaly-mode-with-scaler":
        yield _Option(Setting("no anomaly detection"), _without_anomaly_detection)
    values = [value for node in facts.nodes for value in floats(node.inputs)]
    halves = {value.name: value for value in values if value.dtype in HALVES and value.producer is None}
    weights = [value for value in halves.values() if value.role == "parameter"]
    if found.check == "half-outside-autocast" and weights:
        dtype = getattr(torch, weights[0].dtype)
        converted = partial(_with_inputs_in, dtype)
        yield _Option(Setting("inputs as the weights", weights[0].dtype), converted)
    is_about_float16 = any(value.dtype == "float16" for node in found.nodes for value in (*node.inputs, *node.outputs))
    if found.check in _OF_RANGE and is_about_float16 and found.nodes[0].call.phase != "optimizer":
        devices = program.settings.device, program.settings.rules
        setting = Setting("bfloat16", "float16", loaders=_loaders(program))
        yield _Option(setting, lambda given: given.variant(dtype="bfloat16"), partial(AllInBfloat16, devices))
    if found.check in _OF_STORAGE or (weights and choice.depends_on_values(found)):
        yield from _float32_storage(program, facts, set(halves) - {""}, weights[0].dtype if weights else "")


def _float32_storage(program: Program, facts: Facts, halves: set[str], dtype: str) -> Iterator[_Option]:
    """`dtype` is that of the half-precision weights, if there are any."""
    written = {state.name for node_id, state in facts.states.items() if in_place(facts.by_id[node_id])}
    trained = {name for tensor, (name, _) in program.names.named() if tensor.requires_grad}
    updated = halves & (written | trained if facts.settings.mode == "train" else written)
    loaders = _loaders(program)
    is_whole_model = updated == halves and (loaders or not facts.uses_autocast)
    if not dtype or (updated and not is_whole_model):
        setting = Setting("updated in float32", tensors=sorted(updated))
        yield _Option(setting, default=partial(StoredInFloat32, program.names, halves - updated))
    if not dtype:
        return
    all_wide = partial(StoredInFloat32, program.names, ())
    inputs = [name for _, (name, role) in program.names.named() if role == "input" and name in halves]
    if not facts.uses_autocast:
        setting = Setting("weights in float32 under autocast", dtype, inputs, loaders)
        yield _Option(setting, lambda given: given.variant(autocast=True, dtype=dtype), all_wide)
    yield _Option(Setting("weights in float32", dtype, inputs, loaders), default=all_wide)


def _trial(reruns: Reruns, facts: Facts, option: _Option, found: Candidate) -> Trial:
    """A setting is judged in the format that it leads to."""

    def plan() -> SitePlan | None:
        default = option.default()
        return reruns.plan(default=default) if default else None

    judging = reruns.beside(reruns.reference, dtype="bfloat16") if option.setting.kind == "bfloat16" else reruns
    trial = judging.trial(f"trying {option.setting.kind}", plan, option.change(reruns.program))
    # Nothing excuses an overflow that the setting is meant to remove.
    return trial if found.phase == "backward" and not facts.failure else facts.without_excused_overflow(trial)


def _cures(before: Trial, after: Trial, setting: Setting, found: Candidate) -> bool:
    if not verdict.holds(Trial() if setting.kind == "bfloat16" else before, after):
        return False
    if found.check == "update-rounds-away":  # One step may lose too little for the judge to mind.
        changes = after.of_kind("change")
        return bool(changes) and not any(change.is_off for change in changes)
    return verdict.helps(before, after)


def _on_other_inputs(reruns: Reruns, facts: Facts, option: _Option, found: Candidate, program: Program) -> Outcome:
    other = reruns.beside(reruns.run("running in float32", reruns.plan(default=AllInFloat32()), program), program)
    trial = _trial(other, facts, option, found)
    if not ending_of(other.reference).sound:
        return "holds" if trial.sound else "fails in float32 too"
    return "holds" if verdict.holds(Trial(), trial) else "fails"


def _loaders(program: Program) -> dict[str, str]:
    """The outermost models with half-precision weights that say how `from_pretrained` is given a dtype."""
    found: dict[str, str] = {}
    waiting: list[nn.Module] = list(program.names.modules())
    for module in waiting:
        load = getattr(type(module), "from_pretrained", None)
        is_torchs = frames.owner(getattr(getattr(load, "__code__", None), "co_filename", "")) == "torch"
        keyword = re.search(r"^\s*(torch_dtype|dtype) \(", load.__doc__ or "", re.M) if load and not is_torchs else None
        if keyword is None:
            waiting += module.children()
        elif any(weight.dtype in HALF_DTYPES for weight in module.parameters()):
            found[type(module).__name__] = keyword[1]
    return found


def _with_inputs_in(dtype: torch.dtype, program: Program) -> Program:
    return Inputs(program).converted(dtype)


def _without_anomaly_detection(program: Program) -> Program:
    @contextmanager
    def region() -> Iterator[None]:
        with program.region(), ExitStack() as stack:

            @hook(stack, "torch.autograd._engine_run_backward")
            def run_backward(run_engine: Any, *args: Any, **kwargs: Any) -> Any:
                with torch.autograd.set_detect_anomaly(False):
                    return run_engine(*args, **kwargs)

            yield

    return replace(program, region=region)

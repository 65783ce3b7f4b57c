"""The judge, on runs that are made by hand. Expected figures come from arithmetic."""

import math

import pytest
import torch
from outcomes import diagnosis_of
from torch import nn

import ampexplore as ax
from ampexplore.analysis import verdict
from ampexplore.analysis.masks import NO_MASK, Masks
from ampexplore.diagnose.judge import Judge
from ampexplore.model.deviation import Deviation
from ampexplore.model.finding import Trial
from ampexplore.rerun.changes import Change
from ampexplore.rerun.rerun import Rerun

U = 2.0**-8
ONES = torch.ones(4, 16)


class FixedMasks:
    def __init__(self, edge=NO_MASK):
        self.edge_of_output = lambda name: edge


def judge_of(reference, jitter=None, edge=NO_MASK, dtype="bfloat16"):
    return Judge(reference, dtype, FixedMasks(edge), jitter)


def outputs(**tensors):
    return Rerun(outputs=tensors)


def off(trial):
    return {found.key for found in trial.off}


def jitter_that_gives(run, calls):
    return lambda roundoff, seed: calls.append(roundoff) or run


def test_a_large_output_does_not_hide_a_small_one():
    trial = judge_of(outputs(large=ONES * 1e6, small=ONES)).glance(outputs(large=ONES * 1e6, small=ONES * 1.25))
    assert off(trial) == {("output", "small")} and trial.output_error == pytest.approx(0.25)


@pytest.mark.parametrize("dtype, roundoff", [("bfloat16", 2.0**-8), ("float16", 2.0**-11)])
@pytest.mark.parametrize("times, severity", [(2.9, None), (3.1, "note"), (5, "warning"), (30, "error")])
def test_allowances_are_in_roundoffs(dtype, roundoff, times, severity):
    trial = judge_of(outputs(y=ONES), dtype=dtype).glance(outputs(y=ONES * (1 + times * roundoff)))
    assert (verdict.severity(trial) if trial.off else None) == severity


@pytest.mark.parametrize(
    "other, mismatch",
    [(ONES[:, :3], "shape"), (ONES * math.nan, "nonfinite"), (ONES.tril().log() + 1, "nonfinite"), (None, "missing")],
)
def test_what_only_one_side_has_is_a_difference(other, mismatch):
    run = outputs(x=ONES) if other is None else outputs(x=ONES, y=other)
    (found,) = judge_of(outputs(x=ONES, y=ONES)).glance(run).off
    assert (found.name, found.mismatch, found.error) == ("y", mismatch, math.inf)


@pytest.mark.parametrize("fill", [-1e4, -1e9, -math.inf])
def test_a_mask_counts_only_where_one_side_lacks_it(fill):
    is_masked = torch.arange(16) == 0
    judge = judge_of(outputs(y=ONES.masked_fill(is_masked, -1e4)), edge=-5e3)
    assert judge.glance(outputs(y=(ONES * 1.5).masked_fill(is_masked, fill))).output_error == pytest.approx(0.5)
    assert judge.glance(outputs(y=ONES.masked_fill(is_masked, 0))).worst.is_grave


def test_a_change_is_compared_as_a_vector():
    step = torch.arange(1.0, 33, dtype=torch.float64)
    runs = [Rerun(changes={"w": Change(vector, 0.0, step.shape, "w")}) for vector in (step, -step)]
    (found,) = judge_of(runs[0]).glance(runs[1]).off
    assert (found.key, found.error) == (("change", "w"), pytest.approx(2))


def test_a_healthy_run_costs_no_jitter():
    calls = []
    assert judge_of(outputs(y=ONES), jitter_that_gives(None, calls)).trial(outputs(y=ONES * (1 + U))).is_healthy
    assert calls == []


def test_the_spread_widens_an_allowance_but_excuses_no_ruined_output():
    calls = []
    judge = judge_of(outputs(y=ONES), jitter_that_gives(outputs(y=ONES * 1.1), calls))
    assert judge.trial(outputs(y=ONES * 1.04)).is_healthy and calls == [U]
    assert off(judge.trial(outputs(y=ONES * 1.2))) == {("output", "y")}


def test_a_jitter_that_raises_leaves_only_grave_errors():
    judge = judge_of(outputs(y=ONES), jitter_that_gives(Rerun(exception=KeyError()), []))
    assert judge.trial(outputs(y=ONES * 1.03)).is_healthy and judge.jitter_failure == "KeyError"
    assert not judge.trial(outputs(y=ONES * 1.3)).is_healthy


@pytest.mark.parametrize("left, is_healthy", [(1 + U, True), (1.1, False)])
def test_flips_excuse_only_what_goes_with_them(left, is_healthy):
    trial = judge_of(outputs(y=ONES)).trial(outputs(y=ONES * 1.4), lambda: outputs(y=ONES * left))
    assert trial.is_healthy == is_healthy


@pytest.mark.parametrize(
    "before, after, helps", [(0.4, 0.09, True), (0.4, 0.15, False), (0.02, 0.009, True), (9, 0.5, False)]
)
def test_a_change_helps_if_it_removes_most_of_the_error(before, after, helps):
    runs = [Trial(deviations=[Deviation("output", "y", error, 0.012, 0.05)]) for error in (before, after)]
    assert verdict.helps(*runs) == helps


KEEP = torch.arange(16) > 2
MASKED = {
    "filled": (lambda x, given: x.masked_fill(~KEEP, -1e4), -1e4),
    "chosen": (lambda x, given: torch.where(KEEP, x, -1e9).log_softmax(-1), -1e9),
    "added": (lambda x, given: (x + (1 - KEEP.float()) * -1e4).mT, -1e4),
    "scaled": (lambda x, given: x.masked_fill(~KEEP, -1e9) / 8, -1e9 / 8),
    "given": (lambda x, given: x + given, -1e9),
    "gone": (lambda x, given: (x + given).softmax(-1) * -1e9, None),
    "shifted data": (lambda x, given: x - 1e4, None),
    "scaled data": (lambda x, given: x.sigmoid() * -1e9, None),
}


@pytest.mark.parametrize("name", MASKED)
def test_a_mask_is_known_by_its_origin(name):
    fn, constant = MASKED[name]
    run = ax.capture(fn, (torch.randn(4, 16), (1 - KEEP.float()) * -1e9), mode="no_grad")
    edge = Masks(run._captured.recording).edge_of_output("output")
    assert edge == (pytest.approx(constant / 2) if constant else NO_MASK)


def alarms(run):
    return [finding for finding in run.diagnose() if finding.severity != "note"]


def test_close_choices_may_flip_and_coarse_ones_may_not():
    layer, x = nn.Linear(32, 10), torch.randn(4096, 32)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = layer(x).argmax(-1)
    assert (rounded != layer(x).argmax(-1)).any()
    assert alarms(ax.capture(lambda: layer(x).argmax(-1).tolist()[:400], mode="no_grad")) == []
    assert alarms(ax.capture(lambda: (layer(x) + 100).argmax(-1), mode="no_grad"))


def test_a_gradient_that_is_zero_but_for_rounding_is_noise():
    query, key = nn.Linear(16, 16), nn.Linear(16, 16)
    run = ax.capture(lambda x: (query(x) @ key(x).T).softmax(-1) @ x, torch.randn(32, 16))
    assert alarms(run) == []
    assert list(run.gradient_errors().query("near_zero").name) == ["key.bias"]


def test_a_layer_norm_of_the_cpu_gets_a_note_and_cuda_s_none():
    norm, x = nn.LayerNorm(16).bfloat16(), (torch.randn(4096, 16)).bfloat16()
    norm(x).float().sum().backward()
    assert norm.bias.grad.max() < 4096 * 0.9
    found = {
        rules: ax.capture(
            norm, x, autocast=False, rules=rules, loss=lambda y: (y.float() + 1).square().sum()
        ).diagnose()
        for rules in ("cpu", "cuda")
    }
    assert [(finding.severity, finding.check) for finding in found["cpu"]] == [("note", "accumulation-stalls")]
    assert not found["cuda"]


def test_an_output_class_that_has_no_keys_for_its_parts():
    class Pair:
        def __init__(self, tensor, number):
            self.parts = [tensor, number]

    torch.utils._pytree.register_pytree_node(Pair, lambda pair: (pair.parts, None), lambda parts, _: Pair(*parts))
    run = ax.capture(lambda x: Pair(x @ x, 0.5), torch.randn(4, 4), mode="no_grad")
    assert len(diagnosis_of(run).mixed.of_kind("output")) == 2


@pytest.mark.parametrize("move_in_float32, is_noise", [(1.5, True), (1e-5, False)])
def test_a_gradient_that_its_spread_excuses_is_still_tested_for_noise(move_in_float32, is_noise):
    def with_small(factor):
        return Rerun(outputs={"y": ONES}, gradients={"large": ONES, "small": ONES * 1e-6 * factor})

    def jitter(roundoff, seed):
        return with_small(2.5 if roundoff == U else 1 + move_in_float32)

    trial = judge_of(with_small(1), jitter).trial(with_small(2))
    assert not trial.off
    assert {found.name: found.is_noise for found in trial.of_kind("gradient")} == {"large": False, "small": is_noise}

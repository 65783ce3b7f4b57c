import copy
import gc
import io
import math
import warnings
import xml.etree.ElementTree as ET

import pytest
import torch
import torch.nn.functional as F
from helpers import all_same_bits, line_of
from torch import nn

import ampexplore as ax
from ampexplore.demo_model import TinyTransformer
from ampexplore.monitor.called_step import CalledStep

pytestmark = pytest.mark.filterwarnings("ignore:ampexplore")


class Classifier(nn.Module):
    """Its logits grow as it learns, until a handmade softmax overflows."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1))
        self.head = nn.Linear(16, 4)

    def forward(self, x, labels):
        weights = self.head(self.body(x)).exp()
        chances = weights.float() / weights.float().sum(-1, keepdim=True)
        return F.nll_loss(chances.clamp_min(1e-9).log(), labels)


def clusters(_step):
    labels = torch.randint(4, (16,))
    return F.one_hot(labels, 8) * 4 + torch.randn(16, 8), labels


def text(_step):
    tokens = (torch.randint(20, (2, 1)) + torch.arange(9)) % 20
    return tokens[:, :-1], tokens[:, 1:]


def transformer():
    return TinyTransformer(vocabulary=20, width=16, length=8, layers=1)


class Training:
    """An ordinary float16 loop. `first_bad` is what plain PyTorch says, with the state before that step."""

    def __init__(self, build, batches, *, watched=True, scaler=None, lr=6e-3, wrap=lambda m: m, fused=False, **options):
        torch.manual_seed(0)
        self.model, self.batches = build(), batches
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr, fused=fused)
        self.scaler = torch.amp.GradScaler("cpu", enabled=scaler is not None, **scaler or {})
        self.guard = wrap(self.model)
        if watched:
            self.guard = ax.watch(self.guard, optimizer=self.optimizer, scaler=self.scaler, **options)
        self.first_bad, self.skipped = None, 0

    def run(self, steps, accumulate=1):
        for step in range(steps):
            batch = self.batches(step)
            with torch.autocast("cpu", torch.float16):
                loss = self.guard(*batch)
            if self.first_bad is None and not loss.isfinite():
                self.first_bad = step
            self.scaler.scale(loss / accumulate).backward()
            if (step + 1) % accumulate == 0:
                before = self.scaler.get_scale()
                self.scaler.step(self.optimizer)
                self.scaler.update()
                self.optimizer.zero_grad()
                self.skipped += self.scaler.get_scale() < before
        return self

    def state(self):
        return [self.model.state_dict(), self.optimizer.state_dict()["state"], self.scaler.get_scale(), torch.rand(3)]


@pytest.mark.parametrize("scaler", [pytest.param(None, marks=pytest.mark.slow), {}], ids=["no scaler", "scaler"])
def test_an_overflow_after_hundreds_of_steps_is_caught_and_blamed(scaler):
    plain = Training(Classifier, clusters, watched=False, scaler=scaler).run(450)
    expected = plain.state()
    with pytest.warns(RuntimeWarning, match=f"the loss is inf or NaN at step {plain.first_bad}") as said:
        watched = Training(Classifier, clusters, scaler=scaler).run(450)
    assert all_same_bits(watched.state(), expected)
    assert watched.guard.step == plain.first_bad > 200
    culprit = line_of(Classifier, ".exp()")
    assert len(said) == 1 and f"test_watch.py:{culprit}" in str(said[0].message)

    spoilt = copy.deepcopy(watched.model.eval().state_dict())
    run = watched.guard.capture
    first = run.diagnose()[0]
    assert (first.severity, first.file, first.line) == ("error", __file__, culprit)
    fix = run.repair()
    assert fix.ok and culprit in [site.line for site in fix.sites]
    assert all_same_bits(watched.model.state_dict(), spoilt) and not watched.model.training


@pytest.mark.parametrize(("accumulate", "fused"), [(1, False), (3, True)])
def test_a_healthy_run_with_a_probing_scaler_is_silent_and_unchanged(accumulate, fused):
    options = {"scaler": {"init_scale": 2.0**22, "growth_interval": 8}, "fused": fused}
    expected = Training(transformer, text, watched=False, **options).run(90, accumulate).state()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        watched = Training(transformer, text, headroom_every=40, **options).run(90, accumulate)
        assert watched.guard.capture is None
    assert watched.skipped >= 4
    assert all_same_bits(watched.state(), expected)


class Distance(nn.Module):
    """A row of zeros gives a finite loss, and a NaN gradient at any scale."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 4, bias=False)

    def forward(self, x):
        squares = self.project(x).square().sum(-1)
        return squares.sqrt().float().mean()


def zero_row_at(bad_step):
    buffer = torch.empty(3, 4)  # Filled again for every batch.

    def batches(step):
        buffer.normal_()[0] *= step != bad_step
        return (buffer,)

    return batches


@pytest.mark.parametrize("scaler", [None, {"init_scale": 2.0**30}, {"init_scale": 4.0}], ids=str)
@pytest.mark.parametrize("accumulate", [1, 4])
def test_a_bad_gradient_is_caught_even_where_a_scaler_hides_it(scaler, accumulate):
    guard = Training(Distance, zero_row_at(5), scaler=scaler).run(12, accumulate).guard
    first = guard.capture.diagnose()[0]
    assert (guard.step, first.severity, first.line) == (5, "error", line_of(Distance, "sqrt"))
    assert guard.capture.output.isfinite()


def test_the_weights_are_kept_with_no_optimizer_to_tell_us():
    model, batches = Distance(), zero_row_at(2)
    guard = ax.watch(lambda: {"loss": model(x), "rows": len(x)})
    for step in range(3):
        x = batches(step)[0].clone()
        expected = model(x).item()
        guard()["loss"].backward()
        model.project.weight.data -= 0.1 * model.project.weight.grad
    x = None
    assert model.project.weight.isnan().all()
    assert guard.step == 2 and guard.capture.output["loss"].item() == expected
    assert x is None


@pytest.mark.parametrize("hidden", [False, True], ids=["the module", "a module in a dict"])
def test_the_replay_has_the_random_numbers_and_the_state_of_that_step(hidden):
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.calls = nn.Parameter(torch.ones(50)), 0
            self.generator = torch.Generator()
            self.register_buffer("total", torch.zeros(()))

        def forward(self, batch):
            self.calls += 1
            self.total += 1
            seen = F.dropout(self.weight * batch.pop("x")).sum() * self.calls + self.total
            seen = seen + torch.randn((), generator=self.generator)
            return seen.detach(), seen / (3 - self.calls)

    parts = {"model": (model := Stateful())}
    guard = ax.watch((lambda batch: parts["model"](batch)) if hidden else model)
    outputs = [guard({"x": torch.randn(50)}) for _ in range(5)]
    assert guard.step == 2 and (model.calls, model.total.item()) == (5, 5)
    assert all_same_bits(guard.capture.output, outputs[2])
    assert all_same_bits(guard.capture._captured.again().output, outputs[2])
    assert (model.calls, model.total.item()) == (5, 5)


def test_a_compiled_model_is_caught_and_never_compiled_again():
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    def wrap(model):
        return torch.compile(model, backend=backend, fullgraph=True)

    expected = Training(Classifier, clusters, watched=False, wrap=wrap, lr=0.05).run(60)
    state = expected.state()
    watched = Training(Classifier, clusters, wrap=wrap, lr=0.05, headroom_every=5).run(60)
    assert all_same_bits(watched.state(), state) and len(graphs) == 1
    assert watched.guard.step == expected.first_bad
    assert watched.guard.capture.findings[0].line == line_of(Classifier, ".exp()")


def test_a_guard_within_a_compiled_step():
    guard = ax.watch(model := Distance())
    step = torch.compile(lambda x: guard(x) * 2, backend="eager")
    for index in range(3):
        step(zero_row_at(1)(index)[0]).backward()
        model.zero_grad()
    assert guard.step == 1 and guard.capture.findings[0].line == line_of(Distance, "sqrt")


def test_of_two_calls_with_one_backward_the_bad_one_is_kept():
    guard = ax.watch(Distance())
    (guard(torch.ones(1, 4)) + guard(torch.zeros(1, 4)) + guard(torch.ones(1, 4))).backward()
    assert guard.step == 1


def test_a_fault_outside_the_watched_code_is_not_blamed_on_it():
    guard = ax.watch(model := Distance())
    with pytest.warns(RuntimeWarning, match="replay of this step stayed finite"):
        (guard(torch.ones(1, 4)) + (model.project.weight * 0).sum().sqrt()).backward()
        assert not [finding for finding in guard.capture.findings if finding.severity == "error"]


def test_a_replay_that_finds_no_memory_waits_for_backward():
    model, calls = Distance(), io.StringIO()  # A replay would put a list back.

    def loss(x):
        calls.write("x")
        if calls.tell() == 2:
            raise torch.OutOfMemoryError("no room beside the step's own graph")
        return model(x) / 0

    guard = ax.watch(loss)
    guard(torch.ones(1, 4)).backward()
    assert guard.capture.exception is None and guard.capture.output.isinf()


def test_a_loop_that_keeps_its_losses_keeps_no_batches():
    guard, losses = ax.watch(Distance()), []
    for _ in range(5):
        losses.append(guard(torch.ones(1, 4)))
        losses[-1].backward()
    gc.collect()
    kept = [thing for thing in gc.get_objects() if type(thing) is CalledStep and thing._fn is guard._steps.fn]
    assert [step.number for step in kept] == [4]


def test_evaluation_is_no_step():
    guard = ax.watch(nn.Linear(2, 3))
    with torch.no_grad():
        assert guard(torch.full((1, 2), math.nan)).shape == (1, 3)
    assert guard.capture is None and guard.step is None and guard._steps.count == 0


def test_headroom_sees_the_overflow_coming(tmp_path):
    guard = Training(Classifier, clusters, lr=0.03, headroom_every=10).run(200).guard
    top = guard.headroom().query("module == ''")
    assert list(top.step) == list(range(0, guard.step + 1, 10))
    assert set(top.line) == {line_of(Classifier, ".exp()")}
    assert top.headroom_bits.iloc[-3:].min() < top.headroom_bits.iloc[0] / 2
    words = "".join(ET.parse(guard.plot().save(tmp_path / "headroom.svg")).getroot().itertext())
    assert f"fault at step {guard.step}" in words and "exp at test_watch.py" in words


@pytest.mark.parametrize(
    "mask",
    [
        lambda scores, hidden: scores.masked_fill(hidden, torch.finfo(torch.float16).min),
        lambda scores, hidden: scores + hidden.half() * -1e4,
    ],
)
def test_headroom_is_in_doublings_and_overlooks_masks(mask):
    class Masked(nn.Module):
        def forward(self, scores):
            return mask(scores, torch.tensor([False, True])).clone().softmax(-1).float().sum()

    (model := nn.Sequential()).add_module("<b>&", Masked())
    guard = ax.watch(model, headroom_every=1)
    guard(torch.tensor([65504 / 2**8, 1], dtype=torch.float16, requires_grad=True))
    (row,) = guard.headroom().itertuples()
    assert (row.module, row.dtype) == ("<b>&", "float16")
    assert (row.headroom_bits, row.headroom_ratio) == (8, 256)
    assert "<b>&" in "".join(ET.fromstring(guard.plot().svg).itertext())


def test_mistakes_are_named():
    model = nn.Linear(2, 3)
    with pytest.raises(TypeError, match=r"no scalar loss .* shape \(1, 3\)"):
        ax.watch(model)(torch.ones(1, 2))

    def whole_step(x):
        (loss := model(x).sum()).backward()
        return loss

    with pytest.raises(TypeError, match="calls backward itself"):
        ax.watch(whole_step)(torch.ones(1, 2))
    with pytest.raises(TypeError, match="scaler= must be a GradScaler"):
        ax.watch(model, scaler=1024)
    with pytest.raises(ValueError, match="headroom_every"):
        ax.watch(model, headroom_every=0)
    with pytest.raises(RuntimeError, match="No headroom was sampled"):
        ax.watch(model).plot()

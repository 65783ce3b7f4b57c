"""The verdict itself: its numbers, its grouping, its texts, and captures that cannot run again."""

import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import TESTS, line_of
from hypothesis import given, settings
from hypothesis import strategies as st
from outcomes import diagnosis_of, patch_of
from programs import PROGRAMS, alarms
from torch import nn

import ampexplore as ax
from ampexplore.analysis.checks import CHECKS, import_hint
from ampexplore.model import dtypes

pytestmark = pytest.mark.filterwarnings("ignore")


class Squares(nn.Module):
    def forward(self, h):
        return (h * h).mean(-1)  # the overflow


def overflowing():
    x = torch.tensor([[300.0, 1.0], [2.0, 3.0]]).half()
    return ax.capture(Squares(), (x,), dtype="float16", mode="no_grad")


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.floats(-65000, 65000, width=32), st.sampled_from(["float16", "bfloat16"]))
def test_rounding_agrees_with_torch(value, dtype):
    stored = torch.tensor(value).to(getattr(torch, dtype))
    assert dtypes.rounded(value, dtype) == stored.item()
    above = torch.nextafter(stored.abs(), torch.full_like(stored, torch.inf))
    assert dtypes.spacing(stored.item(), dtype) == above.item() - stored.abs().item()
    assert dtypes.largest(dtype) == torch.finfo(stored.dtype).max


def test_an_overflow_has_its_true_size_and_its_consequences():
    run = overflowing()
    (finding,) = run.findings
    assert (finding.check, finding.severity, finding.phase) == ("overflow", "error", "forward")
    assert (finding.file, finding.line) == (__file__, line_of(Squares, "the overflow"))
    assert "reaches 90,000" in finding.message and "1 of 4 values" in finding.message
    assert list(run.table().set_index("id").loc[list(finding.nodes)].call) == ["mul", "mean"]
    assert finding.confirmed == ""
    assert "finite" in run.diagnose()[0].confirmed
    assert run.findings == run.diagnose()


def test_a_fix_that_does_not_work_is_not_confirmed():
    # It has no source to patch, and in bfloat16 the small term is lost.
    square = eval("lambda h: (h * h + 1).half() - (h * h).half()")
    run = ax.capture(square, (torch.tensor([300.0]).half(),), dtype="float16")
    assert (run.diagnose()[0].check, run.findings[0].confirmed, run.findings[0].patch) == ("overflow", "", None)
    assert "Fix (not run): A run with " in repr(run.findings) and "was not enough" in run.findings[0].fix


def test_twelve_equal_layers_make_one_finding():
    layers = nn.ModuleList(Squares() for _ in range(12))
    x = torch.full((2, 2), 300.0).half()
    (finding,) = ax.capture(lambda x: [layer(x) for layer in layers], (x,), dtype="float16").findings
    assert len(finding.nodes) == 24
    assert "8 more" in finding.message


def test_a_line_in_a_library_comes_with_the_users_own():
    activation = transformers.activations.NewGELUActivation()

    def step(x):
        return activation(x).mean()

    run = ax.capture(step, (torch.full((3,), 50.0).half().requires_grad_(),), dtype="float16")
    first = run.findings[0]
    assert first.file == transformers.activations.__file__
    assert (first.user_file, first.user_line) == (__file__, line_of(step, "activation(x)"))
    assert f"called from test_diagnose.py:{first.user_line}: return activation(x).mean()" in repr(run.findings)


def test_the_verdict_is_first_on_the_screen_and_says_what_was_not_checked():
    run = overflowing()
    assert repr(run).startswith("error [overflow] test_diagnose.py:")
    assert isinstance(run.findings, list)
    assert "Backward: it did not run." in run.findings.unchecked
    assert any("diagnose() runs" in sentence for sentence in run.findings.unchecked)
    assert not any("diagnose() runs" in sentence for sentence in run.diagnose().unchecked)
    assert any("compiled=True" in sentence for sentence in run.findings.unchecked)
    assert not any("compiled=True" in sentence for sentence in run.diagnose(compiled=True).unchecked)


def test_the_users_text_stays_text():
    def step(x):
        raise ValueError("<script>alert(1)</script>")

    run = ax.capture(step, (torch.ones(1),))
    assert diagnosis_of(run).float32.failure.kind == "ValueError"
    found = run.findings
    assert found[0].check == "unrelated-exception"
    assert "<script>" not in found._repr_html_() and "&lt;script&gt;" in found._repr_html_()


def test_a_failure_that_only_observing_causes_is_told_apart():
    def step(x):
        assert len(torch.overrides._get_current_function_mode_stack()) == 0
        return x + 1

    assert [(f.check, f.severity) for f in ax.capture(step, (torch.ones(1),)).diagnose()] == [
        ("observed-only", "warning")
    ]


def test_code_that_cannot_run_twice_is_not_blamed_for_it():
    batches, model = iter([torch.randn(2, 4)]), nn.Linear(4, 4)
    found = ax.capture(lambda: model(next(batches))).diagnose(compiled=True)
    assert alarms(found) == []
    assert any("raises StopIteration" in sentence for sentence in found.unchecked)


def test_an_eps_of_zero_that_is_not_needed_yet_is_a_note():
    found = ax.capture(lambda h: h / (h.abs() + 1e-8), (torch.ones(3).half(),), dtype="float16").diagnose()
    assert [(finding.check, finding.severity) for finding in found] == [("eps-lost", "note")]


def test_the_docs_have_a_row_for_each_check():
    page = (TESTS.parent / "docs" / "reference" / "checks.md").read_text()
    assert sorted(re.findall(r"^\| `([a-z0-9-]+)` \| (?:error|warning|note)", page, re.M)) == sorted(CHECKS)


def test_a_missing_decorator_gets_its_import():
    def step(x):
        return custom_fwd(x)  # noqa: F821

    (finding,) = ax.capture(step, (torch.ones(1),)).findings
    assert finding.check == "missing-import"
    names = {}
    exec(finding.fix.partition("\n")[2], names)
    assert names["custom_fwd"] is torch.amp.custom_fwd
    assert import_hint("name 'model' is not defined") is None


def test_a_gradient_in_another_dtype_is_a_note():
    (note,) = PROGRAMS["gradient_in_another_dtype"].capture(True).findings
    assert (note.check, note.severity) == ("function-gradient-dtype", "note")
    assert "float32 gradient for a bfloat16 input" in note.message


def test_the_deprecated_decorators_are_a_note_where_they_work():
    found = PROGRAMS["deprecated_decorators_on_a_cpu"].capture(True).findings
    assert ("function-deprecated-decorator", "note") in [(finding.check, finding.severity) for finding in found]


def test_trying_the_decorators_leaves_the_function_as_it_was():
    run = PROGRAMS["undecorated_function"].capture(False)
    assert patch_of(run).trial.is_healthy and run.findings[0].confirmed
    assert run._captured.again().exception is not None
    assert "hides the fault" in run.diagnose(compiled=True)[0].message


@pytest.mark.parametrize(
    "name", ["compiled_backward_overflow", "overflow_in_a_handwritten_backward", "running_loss_total"]
)
def test_a_patch_is_confirmed_by_a_run(name):
    run = PROGRAMS[name].capture(False)
    patch, first = patch_of(run), run.findings[0]
    assert patch.trial.is_healthy and first.patch == patch.diff and first.confirmed
    assert (patch.trial.grad_error is not None) == (PROGRAMS[name].settings["mode"] == "train")


def test_a_loss_scale_is_confirmed_by_a_run():
    run = PROGRAMS["no_loss_scaling"].capture(False)
    diagnosis = diagnosis_of(run)
    (scaled,) = diagnosis.trials.values()
    assert diagnosis.mixed.grad_error == pytest.approx(1, abs=0.01)
    assert scaled.is_healthy and scaled.grad_error < 0.1 and run.findings[0].confirmed


def test_a_scaler_does_not_excuse_an_overflow_of_what_was_saved():
    class Shrink(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0] ** 2

    x = torch.full((2,), 300.0).half().requires_grad_()
    run = ax.capture(Shrink, (x,), dtype="float16", loss=lambda y: y.float().sum() * 1e-5, loss_scale=1024)
    assert [(finding.check, finding.severity) for finding in run.findings] == [("overflow", "error")]


def test_diagnosing_changes_nothing():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), Squares()), torch.randn(4, 8)
    model[1].weight.data.fill_(400)
    run = ax.capture(model, (x,), dtype="float16", loss=torch.mean)
    state, random = {name: t.clone() for name, t in model.state_dict().items()}, torch.get_rng_state()
    assert run.diagnose()[0].confirmed
    assert all(torch.equal(t, state[name]) for name, t in model.state_dict().items())
    assert torch.equal(random, torch.get_rng_state()) and model[0].weight.grad is None
    model[0].bias.data += 1
    with pytest.raises(ax.StaleCapture):
        run.diagnose()


def test_a_made_up_loss_gives_notes_only():
    model, x = nn.Linear(4, 4), torch.randn(8, 4)
    faint = ax.capture(lambda x: model(x).float() * 1e-9, (x,), dtype="float16").diagnose()
    assert [(finding.check, finding.severity) for finding in faint] == [("gradient-underflow", "note")]


def test_a_scale_that_is_too_large_is_a_note():
    model, x = nn.Linear(4, 4), torch.randn(8, 4)
    run = ax.capture(model, (x,), dtype="float16", loss=lambda y: y.float().sum(), loss_scale=2.0**16)
    assert [(finding.check, finding.severity) for finding in run.diagnose()] == [("loss-scale-overflow", "note")]


@pytest.mark.parametrize(
    "name", ["undecorated_function", "graph_scatter_reduce", "autocast_other_device", "separate_bias_promotes"]
)
def test_a_fake_capture_finds_what_needs_no_values(name):
    program = PROGRAMS[name]
    fn, args = program.build(False)
    run = ax.capture(fn, args, fake=True, **program.settings)
    found = run.diagnose()
    assert any("fake=True" in sentence for sentence in found.unchecked)
    assert program.miss(found) is None, found


def loop(clip_first, steps=4):
    model, scaler = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2)), torch.amp.GradScaler("cpu", 2.0**18)
    optimizer, x = torch.optim.AdamW(model.parameters(), foreach=True), torch.randn(16, 8)
    with ax.record() as run:
        for _ in range(steps):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = F.mse_loss(model(x), x[:, :2] * 3)
            scaler.scale(loss).backward()
            if not clip_first:
                scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            loss.item()
    assert scaler.get_scale() < 2.0**18
    return run


def test_a_recorded_loop_whose_scaler_skips_steps_is_healthy():
    found = loop(clip_first=False).diagnose()
    assert [finding.check for finding in found if "scale" in finding.check] == ["loss-scale-overflow"]
    assert alarms(found) == []
    assert any("cannot run again" in sentence for sentence in found.unchecked)


def test_a_recorded_loop_that_clips_too_early():
    (finding,) = alarms(loop(clip_first=True).findings)
    assert (finding.check, finding.line) == ("clip-before-unscale", line_of(loop, "clip_grad_norm_"))


def test_a_recorded_forward_pass_that_overflows():
    with ax.record() as run:
        Squares()(torch.full((2, 2), 300.0).half())
    assert [finding.check for finding in run.findings] == ["overflow"]


def test_a_saved_diagnosis_opens_without_torch(tmp_path):
    run = overflowing()
    said = repr(run.diagnose())
    code = "import sys, ampexplore as ax; sys.modules['torch'] = None; print(repr(ax.load(sys.argv[1]).diagnose()))"
    path = run.save(tmp_path / "run.ampx")
    assert subprocess.check_output([sys.executable, "-c", code, path], text=True).strip() == said


def test_assert_clean():
    ax.assert_clean(ax.capture(nn.Linear(4, 4), (torch.randn(2, 4),)))
    run, line = overflowing(), line_of(Squares, "the overflow")
    for rule in ("overflow", f"test_diagnose.py:{line}", f"overflow@diagnose/test_diagnose.py:{line}"):
        ax.assert_clean(run, ignore=rule)
    for rules in (
        [],
        ["eps-lost", f"test_diagnose.py:{line + 1}", f"eps-lost@test_diagnose.py:{line}", f"e.py:{line}"],
    ):
        with pytest.raises(AssertionError, match=r"1 error\n\nerror \[overflow\]"):
            ax.assert_clean(run, ignore=rules)


def test_assert_clean_reads_comments():
    def named(h):
        return h * h  # ampexplore: ignore[overflow]

    def other(h):
        return h * h  # ampexplore: ignore[eps-lost]

    x = torch.tensor([300.0]).half()
    ax.assert_clean(ax.capture(named, (x,), dtype="float16"))
    with pytest.raises(AssertionError):
        ax.assert_clean(ax.capture(other, (x,), dtype="float16"))


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="Did you mean 'overflow'"):
        ax.assert_clean(overflowing(), ignore=["overflw"])
    with pytest.raises(TypeError, match="takes a Capture or an OpCheck, not Squares"):
        ax.assert_clean(Squares())
    with pytest.raises(TypeError, match="compiled= must be"):
        overflowing().diagnose("yes")


@pytest.mark.parametrize("size", [1, 1000])
def test_the_loss_scale_to_try_goes_by_gradients_and_not_by_saved_activations(size):
    weight, x = nn.Parameter(torch.randn(8, 4)), size * torch.randn(32, 8)

    def loss_of(x):
        return 1e-7 * (x @ weight).float().mean()

    (exact,) = torch.autograd.grad(loss_of(x), weight)
    findings = ax.capture(loss_of, x, dtype="fp16").findings
    (fix,) = [finding.fix for finding in findings if finding.check == "gradient-underflow"]
    scale = float(re.search(r"by about (\S+) here", fix)[1].replace(",", ""))
    with torch.autocast("cpu", torch.float16):
        loss = loss_of(x)
    (scaled,) = torch.autograd.grad(scale * loss, weight)
    assert (scaled / scale - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("leaves_region", [False, True])
def test_backward_in_the_region_of_capture_is_not_blamed_on_the_codes_own(leaves_region):
    model, x = nn.Linear(4, 4), torch.randn(8, 4)

    def step(x):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(x).float().square().mean()
            if not leaves_region:
                loss.backward()
        if leaves_region:
            loss.backward()

    (finding,) = ax.capture(step, x, dtype="bf16").findings
    assert finding.check == "backward-inside-autocast"
    assert finding.fix.startswith("Pass autocast=False" if leaves_region else "Call backward after")
    assert len(ax.capture(step, x, autocast=False).findings) == (0 if leaves_region else 1)


def test_a_search_that_does_not_fit_claims_nothing_about_lines_in_float32(monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr("ampexplore.diagnose.reruns.Reruns.culprit", out_of_memory)
    monkeypatch.setattr("ampexplore.diagnose.examination.Examination._add_largest_share", lambda *_: None)
    monkeypatch.setattr("ampexplore.diagnose.examination.Examination._may_be_explained", lambda *_: False)
    found = PROGRAMS["histogram_by_index_put"].capture(False).diagnose()
    (message,) = [finding.message for finding in found if finding.check == "ruinous-rounding"]
    assert message.endswith("No line was found: the search for one did not fit in memory.")
    assert not found.complete

import copy
import gc
import inspect
import math
import subprocess
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import all_same_bits, line_of, load_case, skip_if_torch_cures
from models import build
from outcomes import repaired
from torch import nn
from torch.utils.checkpoint import checkpoint

import ampexplore as ax
from ampexplore import progress


def apart(value, reference):
    return ((value.double() - reference.double()).norm() / reference.double().norm()).item()


def in_half(fn, *args, dtype=torch.float16):
    with torch.autocast("cpu", dtype):
        return fn(*args)


def pasted(fix, **variables):
    exec(fix.code, variables)
    return variables


class Block(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 16), nn.Linear(16, 16)
        self.down.weight.data *= gain
        self.up.weight.data *= 20

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh() * 100)


def loud_stack():
    """Blocks 1 and 3 overflow float16, and the first hides the second."""
    return nn.Sequential(Block(1), Block(2000), Block(1), Block(2000), nn.LayerNorm(16)), torch.randn(8, 16)


@pytest.mark.parametrize("options", [{"mode": "no_grad"}, {"mode": "inference", "rules": "cuda"}, {"mode": "train"}])
def test_finds_the_layers_that_overflow(options):
    model, x = loud_stack()
    exact, steps = model(x), []
    with progress.sent_to(steps.append):
        fix = ax.capture(model, x, dtype="fp16", **options).repair(grad_tolerance=0.5)
    assert [(site.module, site.call) for site in fix.sites] == [("1.down", "linear"), ("3.down", "linear")]
    assert fix.ok and fix.minimal and fix.runs <= 16 and len(steps) == fix.runs + 1
    assert fix.sites[0].line == line_of(Block, "return x +")
    with fix.apply():
        assert apart(in_half(model, x), exact) == pytest.approx(fix.rel_error, rel=0.5)
    assert in_half(model, x).isnan().any() and "forward" not in vars(model[1].down)


def test_a_repair_is_saved_with_its_capture(tmp_path):
    model, x = loud_stack()
    run = ax.capture(model, x, dtype="fp16", mode="no_grad")
    fix, loaded = run.repair(), ax.load(run.save(tmp_path / "run.ampx"))
    again = loaded.repair()
    assert (again.sites, again.code, again.patch, repr(again)) == (fix.sites, fix.code, fix.patch, repr(fix))
    assert in_half(pasted(again, model=model)["model"], x).isfinite().all()
    with pytest.raises(RuntimeError, match="Paste `code`"), again.apply():
        pass
    with pytest.raises(RuntimeError, match="loaded from a file"):
        loaded.repair(tolerance=1e-4)


class Scores(nn.Module):
    def __init__(self):
        super().__init__()
        self.qk = nn.Linear(8, 8)

    def forward(self, x):
        q = self.qk(x)
        weights = (q @ q.mT).softmax(-1)
        return weights @ q


def test_pasted_code_takes_a_name_refuses_other_classes_and_looks_through_wrappers():
    net, x = Scores(), torch.randn(6, 8) * 400
    fix = ax.capture(net, x, dtype="fp16", mode="no_grad").repair()
    for other in (nn.Sequential(Scores()), 3):
        with pytest.raises(TypeError, match=f"for the class Scores, not {type(other).__name__}"):
            pasted(fix, model=other)
    compiled = torch.compile(net, backend="eager", fullgraph=True)
    assert in_half(compiled, x).isnan().any()
    variables = {"nets": {"a": nn.DataParallel(compiled)}, "model": 1, "layer": 2, "path": 3}
    exec(fix.code_for(' nets["a"]\n'), variables)
    assert apart(in_half(compiled, x), net(x)) < 0.01
    assert [variables[name] for name in ("model", "layer", "path")] == [1, 2, 3]
    with pytest.raises(ValueError, match="does not name a variable"):
        fix.code_for("my net")
    with pytest.raises(TypeError, match="as a string"):
        fix.code_for(net)


def test_pasted_code_refuses_another_function():
    x = torch.randn(6, 8) * 400
    fix = ax.capture(step := lambda x: (x @ x.T).softmax(-1), x, dtype="fp16", mode="no_grad").repair()
    with pytest.raises(TypeError, match="for <lambda>"):
        pasted(fix, fn=Scores())
    exec(fix.code_for("step"), variables := {"step": step})
    assert apart(in_half(variables["step"], x), step(x)) < 0.01


def test_a_later_capture_blames_the_users_lines_and_not_the_pasted_code():
    model, x = nn.Sequential(Scores(), nn.Linear(8, 8)), torch.randn(6, 8) * 400
    model[1].weight.data *= 1e4
    pasted(ax.capture(model, x, dtype="fp16", mode="no_grad").repair(), model=model)
    run = ax.capture(model, x, dtype="fp16", mode="no_grad")
    for table in (run.table(), run.table("dynamo"), run.accuracy()):
        assert set(table.file.dropna()) == {__file__}
        assert list(table[table.call == "softmax"].line.unique()) == [line_of(Scores, "softmax")]
    wrong = ax.capture(model, x[:, :3], dtype="fp16", mode="no_grad")._captured.recording.stages["eager"].failure
    assert wrong.site == (__file__, line_of(Scores, "self.qk(x)"))


def test_runs_are_counted():
    model, x = loud_stack()
    run, calls = ax.capture(model, x, dtype="fp16", mode="no_grad"), []
    model.register_forward_pre_hook(lambda *_: calls.append(None))
    assert run.repair().runs == len(calls)


def test_the_float32_run_is_shared_until_the_code_changes():
    layer, factor, dtypes = nn.Linear(8, 8), [1.0], []

    def step(x):
        dtypes.append((y := layer(x)).dtype)
        return y * factor[0]

    for first in ("accuracy", "diagnose", "repair"):
        dtypes.clear()
        run = ax.capture(step, torch.randn(4, 8), dtype="bf16")
        getattr(run, first)()
        assert run.repair().runs == 1 and not run.diagnose() and dtypes.count(torch.float32) == 1
    factor[0] = 2.0  # The kept run would now make the outputs look wholly wrong.
    with pytest.raises(ax.StaleCapture, match="a number is 1 in the capture and 2 in a second run"):
        run.repair()
    kept = weakref.ref(run._captured.program.history.float32_run[1].outputs["output"])
    run.release()
    gc.collect()
    assert kept() is None


def test_pasted_code_compiles_whole_and_survives_a_deep_copy():
    model, x = loud_stack()
    exact, keys = model(x), list(model.state_dict())
    pasted(ax.capture(model, x, dtype="fp16", mode="no_grad").repair(), model=model)
    assert apart(in_half(torch.compile(model, backend="aot_eager", fullgraph=True), x), exact) < 0.01
    twin = copy.deepcopy(model)
    model[1].down.weight.data.zero_()
    assert apart(in_half(twin, x), exact) < 0.01 and list(model.state_dict()) == keys


@pytest.mark.parametrize(
    "name, call",
    [
        ("attention_scores_overflow", "matmul"),
        ("rms_sum_of_squares", "mul"),
        ("normalize_zero_vector", "normalize"),
        ("timestep_cast", "to"),
        ("rotary_float_undone", "matmul"),
        ("clamp_below_one", "clamp"),
        ("mask_fill_constant", "masked_fill"),
    ],
)
def test_functional_calls_are_kept_in_float32_by_apply_and_by_pasted_code(name, call):
    skip_if_torch_cures(name)
    case = load_case(name)
    (fn, args), dtype = case.build(), getattr(torch, case.SETTINGS["dtype"])
    fix, exact = ax.capture(fn, args, **case.SETTINGS).repair(), fn(*args)
    (site,) = fix.sites
    assert site.call == call and "# culprit" in inspect.getsource(case).splitlines()[site.line - 1]
    with fix.apply():
        applied = [in_half(fn, *args, dtype=dtype) for _ in range(2)]
    assert apart(applied[0], exact) == pytest.approx(fix.rel_error, rel=1e-3) and fix.rel_error < 0.01
    variable = "model" if isinstance(fn, nn.Module) else fn.__name__
    repaired = pasted(fix, **{variable: fn})[variable]
    assert all_same_bits([in_half(repaired, *args, dtype=dtype)] * 2, applied)
    compiled = in_half(torch.compile(repaired, backend="eager", fullgraph=True), *args, dtype=dtype)
    assert all_same_bits(compiled, applied[0])


OPERATORS = {
    "rmul": lambda h: 1e3 * h,
    "truediv": lambda h: h / 1e-3,
    "rtruediv": lambda h: 1e6 / (h.abs() + 1),
    "pow": lambda h: h**4,
    "rsub": lambda h: 1e5 - h,
    "einsum": lambda h: torch.einsum("ij,ij,ij->ij", h, h, h),
    "half": lambda h: (h.float() * 1e3).half(),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_dynamo_gives_operators_the_same_names(name):
    def scaled(x, w):
        return OPERATORS[name](x @ w).float() / 1e4

    args = torch.randn(4, 4) * 100, torch.randn(4, 4)
    fix = ax.capture(scaled, args, dtype="fp16", mode="no_grad").repair()
    compiled = torch.compile(pasted(fix, scaled=scaled)["scaled"], backend="eager", fullgraph=True)
    exact = (args[0] @ args[1]) / 10 if name == "half" else scaled(*args)
    assert len(fix.sites) == 1 and apart(in_half(compiled, *args), exact) < 0.01
    torch._dynamo.reset()


class Checkpointed(nn.Module):
    def __init__(self, how, gain):
        super().__init__()
        self.how, self.gain, self.fc = how, gain, nn.Linear(8, 8)

    def normed(self, h):
        h = F.dropout(self.fc(h), 0.2) * self.gain
        return h * (h * h).mean(-1, keepdim=True).rsqrt()

    def forward(self, h):
        return checkpoint(self.normed, h, use_reentrant=self.how == "reentrant")


@pytest.mark.parametrize("how", ["reentrant", "plain"])
def test_a_pin_holds_when_a_checkpoint_recomputes(how):
    model = nn.Sequential(nn.Linear(8, 8), Checkpointed(how, 1), Checkpointed(how, 2000))
    x, target = torch.randn(6, 8), torch.randn(6, 8)

    def gradient(half):
        torch.manual_seed(1)
        model.zero_grad()
        F.mse_loss((in_half(model, x) if half else model(x)).float(), target).backward()
        return model[0].weight.grad

    fix = ax.capture(model, x, dtype="fp16", loss=lambda y: F.mse_loss(y.float(), target)).repair()
    assert {(site.module, site.call) for site in fix.sites} == {("2", "mul")}
    exact = gradient(False)
    assert apart(gradient(True), exact) > 0.5
    with fix.apply():
        assert apart(gradient(True), exact) < 0.01
    pasted(fix, model=model)
    assert apart(gradient(True), exact) < 0.01


def test_says_when_pasted_code_cannot_reach_a_recomputation():
    def normed(h):
        return h * (h * h).mean(-1, keepdim=True).rsqrt()

    def step(x, w):
        return checkpoint(normed, x @ w, use_reentrant=False).float()[:, 0].sum()

    x, w = torch.randn(6, 8) * 300, torch.randn(8, 8, requires_grad=True)
    fix = ax.capture(step, (x, w), dtype="fp16", loss_scale=64).repair()
    assert fix.ok and "`code` does not reach these calls" in " ".join(fix.notes)
    assert "h.float() * h.float()" in fix.patch
    with fix.apply():
        (gradient,) = torch.autograd.grad(in_half(step, x, w), w)
    assert apart(gradient, torch.autograd.grad(step(x, w), w)[0]) < 0.01


def test_a_custom_backward_that_raises():
    case = load_case("undecorated_function")
    fn, args = case.build()
    fix = ax.capture(fn, args, **case.SETTINGS).repair()
    exact = torch.autograd.grad(fn(*args).sum(), args[1])[0]
    with fix.apply():
        assert apart(torch.autograd.grad(in_half(fn, *args).sum(), args[1])[0], exact) < 0.01
    with pytest.raises(RuntimeError, match="dtype"):
        in_half(fn, *args).sum().backward()
    pasted(fix, Project=case.Project)
    assert apart(torch.autograd.grad(in_half(fn, *args).sum(), args[1])[0], exact) < 0.01


def test_an_in_place_total_is_mended_where_it_is_made():
    def total(x, w):
        rows = (x @ w).abs()
        result = torch.zeros_like(rows[0])
        for row in rows:
            result += row
        return result

    fix = ax.capture(total, (torch.randn(500, 4), torch.randn(4, 4)), dtype="bf16", mode="no_grad").repair()
    assert [site.call for site in fix.sites] == ["zeros_like"] and fix.rel_error < 0.01


def test_a_site_in_the_loss():
    def squared(output):
        return (output * output).float().mean()

    model, x = nn.Linear(4, 4), torch.randn(64, 4) * 400
    fix = ax.capture(model, x, dtype="fp16", loss=lambda output: squared(output) * 1e-3).repair(grad_tolerance=0.1)
    assert fix.sites == [] and fix.ok  # Its gradient does not need the square.
    fix, result = repaired(ax.capture(model, x, dtype="fp16", loss=lambda output: squared(output).log()))
    assert [(site.call, site.line) for site in fix.sites] == [("mul", line_of(squared, "return"))]
    assert "loss_fn = with_float32_calls(loss_fn" in fix.code and result.code_errors.meets(result.bounds)


def test_half_weights_stay_half():
    model, x = loud_stack()
    model, x = model.half(), x.half()
    exact = copy.deepcopy(model).float()(x.float())
    fix, result = repaired(ax.capture(model, x, autocast=False, mode="no_grad"))
    assert fix.ok and {"1.down", "3.down"} <= {site.module for site in fix.sites}
    assert 0 < result.followers < len(fix.sites)
    with fix.apply():
        assert apart(model(x), exact) < 0.01
    pasted(fix, model=model)
    assert apart(model(x), exact) < 0.01 and all(p.dtype is torch.float16 for p in model.parameters())


def test_a_pinned_norm_keeps_its_half_statistics():
    model, x = nn.Sequential(nn.BatchNorm1d(4)).half(), torch.randn(16, 4).half() + 3
    model[0].weight.data.fill_(6e4)
    twin = copy.deepcopy(model).float()
    fix = ax.capture(model, x, autocast=False, mode="no_grad").repair()
    with fix.apply():
        assert apart(model(x), twin(x.float())) < 1e-3
    assert apart(model[0].running_mean, twin[0].running_mean) < 1e-3


def test_many_small_errors_need_a_tighter_tolerance():
    model, args, kwargs = build("gpt2")
    run = ax.capture(model, args, kwargs, dtype="bf16")
    healthy = run.repair()
    assert healthy.ok and healthy.sites == [] and healthy.runs == 2 and healthy.code.startswith("# Nothing")
    with healthy.apply():
        assert in_half(model, *args).logits.dtype is torch.float16
    fix = run.repair(tolerance=healthy.rel_error / 2)
    assert [site.module for site in fix.sites] == ["lm_head"] and fix.rel_error < healthy.rel_error / 2


def test_a_deep_relu_network_is_sensitive_and_not_broken():
    model = nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU())))
    x, target = torch.randn(64, 32), torch.randn(64, 32)

    def repair(dtype, factor=1.0, **options):
        return ax.capture(model, x, dtype=dtype, loss=lambda y: F.mse_loss(y, target) * factor).repair(**options)

    fix = repair("bf16")
    assert fix.ok and fix.sites == [] and fix.grad_error > 0.3
    assert not repair("bf16", grad_tolerance=0.3, max_runs=6).ok
    assert not repair("fp16", factor=1e-9, max_runs=6).ok


def test_one_sensitive_site_is_pinned_all_the_same():
    class Sharp(nn.Module):
        def __init__(self):
            super().__init__()
            self.phases, self.head = nn.Linear(16, 16), nn.Linear(16, 16)

        def forward(self, x):
            return self.head(self.phases(x * 400).sin()).float().square().mean() + 10

    fix = ax.capture(Sharp(), torch.randn(32, 16), dtype="bf16").repair()
    assert [site.module for site in fix.sites] == ["phases"]


@pytest.mark.parametrize("name", ["no_loss_scaling", "large_loss_backward_overflow"])
def test_simpler_cures_are_measured(name):
    case = load_case(name)
    model, args = case.build()
    scale, bfloat16 = ax.capture(model, args, **case.SETTINGS).repair().alternatives

    def gradient(dtype, scale=1):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = model(*args)
        return torch.cat([g.flatten() / scale for g in torch.autograd.grad(loss * scale, list(model.parameters()))])

    factor = 2.0 ** int(scale.change.removeprefix("loss_scale=2**"))
    assert scale.ok and scale.grad_error == pytest.approx(apart(gradient(torch.float16, factor), gradient(None)), 1e-3)
    assert bfloat16.ok and bfloat16.grad_error == pytest.approx(apart(gradient(torch.bfloat16), gradient(None)), 1e-3)


def test_bfloat16_is_tried_in_the_users_own_region():
    model, x = loud_stack()
    fix = ax.capture(lambda x: in_half(model, x), x, autocast=False, mode="no_grad").repair()
    expected = apart(in_half(model, x, dtype=torch.bfloat16), model(x))
    assert fix.alternatives[0].rel_error == pytest.approx(expected, rel=1e-3) and len(fix.sites) == 2


def test_nothing_to_repair_says_why_a_warning_stands():
    layer, x = nn.Linear(8, 8).bfloat16(), torch.randn(4, 8).bfloat16()
    optimizer = torch.optim.SGD(layer.parameters(), lr=1e-6)

    def step(x):
        (loss := layer(x).float().square().mean()).backward()
        optimizer.step()
        return loss

    run = ax.capture(step, x, autocast=False, dtype="bf16")
    headline, reason, *_ = run.repair().notes
    assert headline.startswith("Nothing to repair") and run.findings[0].severity == "warning"
    assert f"`{run.findings[0].check}`" in reason and "compares only outputs and gradients" in reason


def test_a_large_output_does_not_hide_a_bad_one():
    def step(x, t):
        return x * 100, (t @ t.new_ones(1, 4)).float().sin()

    run = ax.capture(step, (torch.randn(64, 64), torch.rand(4, 1) * 3000), dtype="bf16", mode="no_grad")
    assert [site.line for site in run.repair().sites] == [run.diagnose()[0].line] == [line_of(step, "return")]


def test_says_when_float32_is_bad_too():
    fix = ax.capture(lambda x: (x @ x - 100).log(), torch.randn(4, 4), mode="no_grad").repair()
    assert not fix.ok and fix.sites == [] and fix.runs == 2
    assert "the float32 run has inf or NaN in output" in fix.notes[0]


def test_says_when_nothing_helps():
    fix = ax.capture(lambda x: x @ x + x.element_size(), torch.randn(4, 4).bfloat16(), mode="no_grad").repair()
    assert not fix.ok and fix.sites == [] and "no choice of call sites meets the tolerance" in fix.notes[0]


@pytest.mark.parametrize("max_runs", range(2, 9))
def test_keeps_to_its_budget(max_runs):
    case = load_case("attention_scores_overflow")
    fix = ax.capture(*case.build(), **case.SETTINGS).repair(max_runs=max_runs)
    assert fix.runs <= max_runs and fix.ok == (max_runs > 2) == (fix.rel_error < math.inf)
    assert ("max_runs" in repr(fix)) == (not fix.minimal)
    compile(fix.code, "pasted", "exec")


def test_a_repaired_model_can_be_captured():
    case = load_case("attention_scores_overflow")
    model, args = case.build()
    with ax.capture(model, args, **case.SETTINGS).repair().apply():
        run = ax.capture(model, args, **case.SETTINGS)
        assert run.output.isfinite().all() and run.repair().sites == []


@pytest.mark.parametrize("bad", [{"tolerance": 0}, {"tolerance": "1%"}, {"grad_tolerance": math.nan}, {"max_runs": 1}])
def test_bad_arguments(bad):
    with pytest.raises(ValueError, match=f"{next(iter(bad))}="):
        ax.capture(nn.Linear(2, 2), torch.ones(2)).repair(**bad)


def test_names_stay_text():
    model, name = nn.Sequential(), "<b>'\n"
    model.add_module(name, nn.Linear(4, 4))
    x = torch.full((2, 4), 1e6)
    fix = ax.capture(model, x, dtype="fp16", mode="no_grad").repair()
    assert "<b>'" not in fix._repr_html_() and "&lt;b&gt;" in fix._repr_html_()
    assert in_half(pasted(fix, model=model)["model"], x).isfinite().all()


T5 = """
import sys, torch, transformers
name = "google/flan-t5-small"
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = transformers.T5ForConditionalGeneration.from_pretrained(name, dtype=torch.float32).eval()
batch = dict(tokenizer("translate English to German: The house is wonderful.", return_tensors="pt"))
batch["labels"] = tokenizer("Das Haus ist wunderbar.", return_tensors="pt").input_ids
with torch.no_grad():
    exact = model(**batch)
"""
T5_CHECK = """
for fn in (model, torch.compile(model, backend="aot_eager")):
    with torch.no_grad(), torch.autocast("cpu", torch.float16):
        print(((fn(**batch).logits - exact.logits).norm() / exact.logits.norm()).item())
assert "ampexplore" not in sys.modules
"""


def test_a_line_that_overflows_in_many_layers_is_not_tried_in_each():
    class Block(nn.Module):
        def forward(self, x):
            return (x * 300).float().div(300).half()

    run = ax.capture(nn.Sequential(*(Block() for _ in range(9))), torch.full((4,), 300.0).half(), mode="no_grad")
    quick, result = repaired(run)
    thorough = run.repair(max_runs=60)
    assert [site.module for site in quick.sites] == list("012345678") and quick.sites == thorough.sites
    assert thorough.runs - quick.runs == 7 and thorough.minimal
    assert quick.ok and not quick.minimal and result.presumed == 7


@pytest.mark.slow
def test_flan_t5_base_takes_at_most_8_runs(pretrained):
    pretrained("google/flan-t5-base")
    exec(T5.replace("flan-t5-small", "flan-t5-base"), loaded := {})
    model, batch = loaded["model"], loaded["batch"]
    run = ax.capture(model, (), batch, dtype="fp16", mode="no_grad", rules="cuda")
    fix = run.repair()
    assert run.output.loss.isnan() and fix.ok and fix.runs <= 8
    exec(fix.code, {"model": model})
    with torch.no_grad(), torch.autocast("cpu", torch.float16):
        assert model(**batch).loss.item() == pytest.approx(loaded["exact"].loss.item(), rel=0.01)


@pytest.mark.slow
def test_flan_t5_small(pretrained):
    pretrained("google/flan-t5-small")
    exec(T5, loaded := {})
    assert loaded["exact"].loss.item() == pytest.approx(0.6048, abs=1e-4)
    wanted = [f"encoder.block.{block}.layer.1.DenseReluDense.wo" for block in (6, 7)]
    for rules in ("cuda", "cpu"):
        run = ax.capture(loaded["model"], (), loaded["batch"], dtype="fp16", mode="no_grad", rules=rules)
        fix = run.repair()
        assert run.output.loss.isnan()
        assert fix.ok and [site.module for site in fix.sites] == wanted and fix.runs <= 8
    assert list(run.accuracy().max_abs[:2].round()) == [70342, 83589]
    done = subprocess.run([sys.executable, "-c", T5 + fix.code + T5_CHECK], capture_output=True, text=True, check=True)
    eager, compiled = map(float, done.stdout.split())
    assert eager < 1e-3 and compiled < 1e-3

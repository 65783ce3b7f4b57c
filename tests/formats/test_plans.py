"""`what_if` and `plan`, checked by torchao and by plain runs."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from helpers import all_same_bits
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

import ampexplore as ax
from ampexplore import cli


def distance(got, exact):
    return ((got.float() - exact).norm() / exact.norm()).item()


def mlp():
    return nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 96), nn.GELU(), nn.Linear(96, 64))


def with_an_outlier():
    """Layer 1 makes one huge channel, which layer 2 ignores. A shared scale flushes the others in both."""
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(5)))
    for layer in model:
        nn.init.orthogonal_(layer.weight)
    model[1].weight.data[0] *= 1e6
    model[2].weight.data[:, 0] = 0
    return model


def serving(model, x, **options):
    return ax.capture(model, x, **{"autocast": False, "mode": "no_grad"} | options)


@pytest.mark.parametrize("format", ["fp8", "fp8-rowwise", "mxfp8", "mxfp4"])
def test_the_code_gives_the_planned_error_in_torchao(format):
    model, x = mlp(), torch.randn(48, 64)
    plan = serving(model, x).what_if({"0": format, "4": format})
    scope = {"model": copy.deepcopy(model)}
    exec(plan.code, scope)
    converted = scope["model"]
    with torch.no_grad():
        assert distance(converted(x.to(converted[2].weight.dtype)), model(x)) == pytest.approx(plan.rel_error, rel=0.2)
    assert (type(converted[2]), type(converted[2].weight)) == (nn.Linear, nn.Parameter)


@pytest.mark.parametrize(("format", "recipe"), [("fp8", "tensorwise"), ("fp8-rowwise", "rowwise")])
def test_the_gradients_are_those_of_torchaos_recipe(format, recipe):
    model, x = mlp(), torch.randn(48, 64)
    plan = ax.capture(model, x, autocast=False, loss=lambda y: y.square().sum()).what_if(format)
    scope = {"model": copy.deepcopy(model)}
    exec(plan.code, scope)
    assert recipe in plan.code
    scope["model"](x).square().sum().backward()
    with plan.apply():
        model(x).square().sum().backward()
    for ours, theirs in zip(model.parameters(), scope["model"].parameters(), strict=True):
        assert distance(ours.grad, theirs.grad) < 1e-3


def test_a_plan_mixes_formats_and_holds_on_every_input():
    model, batches = with_an_outlier(), [torch.randn(32, 64) for _ in range(3)]
    before = copy.deepcopy(model.state_dict())
    plan = serving(model, batches[0]).plan("NVFP4, fp8", tolerance=0.15, inputs=batches[1:])
    assert plan.ok
    assert sorted(plan.formats) == ["0", "3", "4"]
    assert set(plan.formats.values()) == {"nvfp4", "fp8"}
    exact = [model(x) for x in batches]
    with plan.apply():
        assert max(distance(model(x), y) for x, y in zip(batches, exact, strict=True)) == pytest.approx(plan.rel_error)
    assert plan.rel_error <= 0.15
    assert all_same_bits(model.state_dict(), before)


def test_a_tolerance_that_nothing_meets_is_not_met():
    plan = serving(mlp(), torch.randn(8, 64), autocast=True, dtype="bf16").plan(["fp8"], tolerance=1e-5)
    assert (plan.ok, plan.formats) == (False, {})
    assert "misses the tolerance" in plan.notes[0]


@pytest.mark.parametrize("beside", ["large output", "tokens"])
def test_the_tolerance_holds_for_each_output(beside):
    model, x = mlp(), torch.randn(64, 64)

    def outputs(x):
        return x * 30, model(x).argmax(-1) if beside == "tokens" else model(x)

    run = serving(outputs, x)
    plan = run.plan(["nvfp4", "fp8"], tolerance=0.1)
    with plan.apply():
        got = outputs(x)[1]
    error = (got != outputs(x)[1]).float().mean().item() if beside == "tokens" else distance(got, outputs(x)[1])
    assert plan.ok and plan.formats and 0 < error <= 0.1 and plan.rel_error == pytest.approx(error, rel=1e-3)
    assert run._captured.recording.plan.worst_output == "output[1]"


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("is_padded", [False, True])
def test_layers_that_torch_would_fuse_are_rounded(is_padded):
    layer = nn.TransformerEncoderLayer(64, 4, 64, 0.0, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval().requires_grad_(False), torch.randn(4, 8, 64)
    padding = torch.arange(8) >= torch.tensor([[8], [5], [6], [3]]) if is_padded else None
    plan = serving(model, (x, None, padding)).what_if("nvfp4")
    with plan.apply():
        got = model(x, None, padding)
    assert plan.ok and plan.complete and len(plan.formats) == 4
    assert 0.02 < plan.rel_error < 0.2 and plan.rel_error == pytest.approx(distance(got, model(x, None, padding)), 1e-3)
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_a_planned_layer_that_is_never_reached_makes_the_plan_incomplete():
    class ServedByKernel(nn.Linear):
        def forward(self, x):
            return super().forward(x) if torch.is_grad_enabled() else x @ self.weight.T + self.bias

    plan = serving(nn.Sequential(nn.Linear(64, 64), ServedByKernel(64, 64)), torch.randn(8, 64)).what_if("fp8")
    assert not plan.complete and not plan.ok
    assert repr(plan).startswith("Incomplete") and "product of 1," in plan.notes[0]


def test_the_metric_can_be_kl():
    model, x = mlp(), torch.randn(16, 64) * 20
    plan = serving(model, x).plan(["mxfp4"], tolerance=0.5, metric="kl")
    exact = model(x).log_softmax(-1)
    with plan.apply():
        divergence = F.kl_div(model(x).log_softmax(-1), exact, reduction="batchmean", log_target=True)
    assert plan.formats
    assert divergence.item() == pytest.approx(plan.rel_error, rel=0.01)


def test_kl_holds_for_each_head():
    calm, sharp, x = nn.Linear(64, 64), nn.Linear(64, 64), torch.randn(32, 64)
    sharp.weight.data *= 10

    def heads(x):
        return calm(x), sharp(x)

    plan, exact = serving(heads, x).plan(["fp8"], tolerance=1e-3, metric="kl"), heads(x)
    with plan.apply():
        pairs = [(y.log_softmax(-1), wanted.softmax(-1)) for y, wanted in zip(heads(x), exact, strict=True)]
    assert plan.formats == {"calm": "fp8"}
    assert max(F.kl_div(*pair, reduction="batchmean").item() for pair in pairs) == pytest.approx(plan.rel_error, 0.01)


def test_layers_that_only_choices_are_made_from_do_not_come_free():
    head, chooser, x = nn.Linear(64, 64), mlp(), torch.randn(64, 64)
    plan = serving(lambda x: (head(x), chooser(x).argmax(-1)), x).plan(["nvfp4", "fp8"], tolerance=0.045)
    assert plan.formats.get("head") == "fp8"
    assert plan.table()["sensitivity"].min() > 0.01


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.stem, self.gpt, self.odd = (
            nn.Embedding(50, 32),
            nn.Conv1d(6, 6, 1),
            Conv1D(20, 32),
            nn.Linear(20, 32),
        )
        self.head = nn.Linear(32, 50, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(checkpoint(self.odd, self.gpt(self.stem(self.embed(ids))), use_reentrant=False))


def test_addmm_ties_odd_sizes_and_checkpoints_and_what_is_not_eligible():
    plan = ax.capture(Assorted(), torch.randint(50, (2, 6)), loss=lambda y: y.float().square().mean()).what_if("mxfp8")
    table = plan.table().set_index("module")
    assert table.flops.dropna().to_dict() == {
        "gpt": 2 * 12 * 32 * 20,
        "odd": 2 * 12 * 20 * 32,
        "head": 2 * 12 * 32 * 50,
    }
    assert table.reason["stem"] == "it is a convolution"
    assert 0.01 < plan.grad_error < 0.2
    assert "Left out: 'gpt'" in plan.code.replace("\n# ", " ")


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda run: run.what_if("int4"), "fp8.*fp8-rowwise.*mxfp8.*mxfp4.*nvfp4"),
        (lambda run: run.what_if({"attn.*": "fp8"}), "fits no eligible layer"),
        (lambda run: run.plan([], tolerance=0.1), "list of formats"),
        (lambda run: run.plan(["fp8"], tolerance=0), "positive number"),
        (lambda run: run.plan(["fp8"], tolerance=0.1, metric="mse"), "metric="),
    ],
)
def test_a_mistake_is_named(call, said):
    with pytest.raises(ValueError, match=said):
        call(serving(mlp(), torch.randn(4, 64)))


def test_a_plan_is_saved_and_names_stay_text(tmp_path):
    model = nn.ModuleDict({"<b>up": nn.Linear(64, 64)})
    run = serving(lambda x: model["<b>up"](x), torch.randn(4, 64))
    plan = run.plan(["fp8"], tolerance=0.1)
    assert "&lt;b&gt;up" in plan._repr_html_()
    assert "<b>up" not in plan._repr_html_()
    run.save(tmp_path / "run.ampx")
    assert ax.load(tmp_path / "run.ampx")._captured.recording.plan == run._captured.recording.plan


SCRIPT = """
import torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Linear(64, 32))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(2):
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(torch.randn(16, 64)).float().square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_the_command_plans_a_step_of_a_script(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(SCRIPT)
    assert cli.main(["run", "train.py", "--plan", "fp8", "--tolerance", "10%", "--json"]) == 0
    plan = json.loads(capfd.readouterr().out)["plan"]
    assert (plan["ok"], plan["formats"]) == (True, {"0": "fp8", "2": "fp8"})
    assert 0.01 < plan["rel_error"] < 0.1
    assert cli.main(["run", "train.py", "--plan", "fp8"]) == cli.OWN_FAILURE
    assert "go together" in capfd.readouterr().err

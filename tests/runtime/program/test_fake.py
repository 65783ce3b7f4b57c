"""Shapes and dtypes with no weights."""

import contextlib
import copy

import models
import pytest
import torch
from helpers import all_same_bits, line_of, one
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

import ampexplore as ax
from benchmarks import huge, memory

HOMES = {"meta": lambda: torch.device("meta"), "fake mode": FakeTensorMode, "real": contextlib.nullcontext}
SAME = ["op", "inputs", "phase", "module", "line", "in_dtypes", "out_dtypes", "out_shapes", "reason", "name"]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(16, 8), nn.LayerNorm(8), nn.Linear(8, 16, bias=False)
        self.batch_norm, self.attention = nn.BatchNorm1d(8), nn.MultiheadAttention(8, 2, dropout=0.1)
        self.head.weight = self.embed.weight
        self.offsets = torch.zeros(8)

    def forward(self, ids):
        h = self.norm(self.embed(ids) + self.offsets + torch.arange(8, device=ids.device))
        h = self.batch_norm(self.attention(h, h, h, need_weights=False)[0].flatten(0, 1))
        return nn.functional.cross_entropy(self.head(h), ids.flatten())


def build(home):
    with HOMES[home]():
        return Net(), torch.zeros(4, 2, dtype=torch.long)


def sound(run):
    if run.exception:
        raise run.exception
    return run


def state(model):
    tensors = [*model.parameters(), *model.buffers(), model.offsets]
    return [(id(t), type(t), t.device, t.grad, t._version) for t in tensors]


@pytest.mark.parametrize(
    ("home", "rules", "mode"),
    [("meta", "cuda", "train"), ("fake mode", "cpu", "train"), ("real", "cuda", "train"), ("meta", "mps", "inference")],
)
def test_the_ops_are_those_of_a_real_run_and_the_model_is_as_it_was(home, rules, mode):
    def capture(call, fake):
        return sound(ax.capture(*call, rules=rules, mode=mode, fake=fake))

    real = capture(build("real"), fake=False)
    model, ids = build(home)
    before, values = state(model), copy.deepcopy(model.state_dict()) if home == "real" else {}
    run = capture((model, ids), fake=True)
    table = run.table()
    assert table[SAME].values.tolist() == real.table()[SAME].values.tolist()
    assert table.max_abs.isna().all() and isinstance(run.output, FakeTensor)
    assert run.saved_tensors().values.tolist() == real.saved_tensors().values.tolist()
    assert state(model) == before
    assert all(all_same_bits(model.state_dict()[name], value) for name, value in values.items())


def test_compiled_stages_are_those_of_a_real_run():
    real, fake = (ax.capture(*build(home), rules="cuda", fake=home == "meta") for home in ("real", "meta"))
    for stage in ("dynamo", "aot_forward", "aot_backward"):
        columns = ["op", "out_dtypes", "name"]
        assert fake.table(stage)[columns].values.tolist() == real.table(stage)[columns].values.tolist() != []


def test_a_capture_within_the_users_own_fake_mode():
    with FakeTensorMode() as mode:
        run = sound(ax.capture(nn.Linear(4, 4), torch.ones(2, 4), rules="cuda", fake=True))
        assert torch.ones(1).fake_mode is mode
    assert run.output.dtype is torch.float16


def test_fake_cuda_tensors_get_cudas_rules():
    with FakeTensorMode():
        x = torch.empty(2, 2, device="cuda")
    assert sound(ax.capture(lambda x: (x @ x).softmax(0), x, fake=True)).output.dtype is torch.float32


def test_a_whole_step_whose_model_cannot_be_seen_beforehand():
    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, weight: weight * 2)
        backward = staticmethod(lambda ctx, gradient: gradient * 2)

    class Layer(nn.Linear):
        def forward(self, x):
            return x.cuda() @ Scaled.apply(self.weight) + self.bias

    with torch.device("meta"):
        parts = {"model": Layer(4, 4), "x": torch.ones(2, 4)}
    optimizer = torch.optim.AdamW(parts["model"].parameters())

    def step():
        parts["model"](parts["x"]).sum().backward()
        optimizer.step()

    table = sound(ax.capture(step, rules="cuda", fake=True)).table()
    assert one(table, op="aten.mm.default", phase="forward").out_dtypes == ("float16",)
    assert set(table.query("op == 'aten.addcdiv_.default'").out_shapes) == {((4, 4),), ((4,),)}
    assert not optimizer.state and parts["model"].weight.is_meta and parts["model"].weight.grad is None


def test_an_rnn_keeps_its_own_weights():
    layer = nn.GRU(4, 4, device="meta")
    assert sound(ax.capture(layer, torch.ones(3, 1, 4), rules="cuda", fake=True)).output[0].shape == (3, 1, 4)
    assert layer._flat_weights[0] is layer.weight_ih_l0 and layer.weight_ih_l0.is_meta


def branches(x):
    return x if x.sum() > 0 else -x


def selects(x):
    return x[x > 0]


def converts(x):
    return x.numpy()


@pytest.mark.parametrize("fn", [branches, selects, converts])
def test_code_that_needs_a_value_is_named_by_its_line(fn):
    run = ax.capture(fn, torch.ones(3, device="meta"), fake=True)
    assert f"The code at test_fake.py:{line_of(fn, 'return')} needs a tensor's real values" in run.notes()[1]


def test_what_needs_values_refuses():
    for home, word in (("meta", "Meta"), ("fake mode", "Fake")):
        with pytest.raises(ValueError, match=f"{word} tensors have no values.*fake=True"):
            ax.capture(*build(home))
    with pytest.raises(RuntimeError, match="needs real values"):
        ax.capture(*build("meta"), fake=True).accuracy()
    with pytest.raises(ValueError, match="lazy module"):
        ax.capture(nn.LazyLinear(2), torch.ones(2), fake=True)


@pytest.mark.parametrize("name", ["gpt2", "t5", "vit"])
def test_library_models_on_the_meta_device(name):
    with torch.device("meta"):
        model, args, kwargs = models.build(name)
    table = sound(ax.capture(model, args, kwargs, rules="cuda", fake=True)).table()
    assert set(table.name) >= {f"{name}.grad" for name, _ in model.named_parameters()}


@pytest.mark.slow
def test_a_70b_llama_fits_in_two_gigabytes_and_its_report_opens(browser, tmp_path):
    import pages

    report = tmp_path / "llama.html"
    assert memory.peak_bytes(huge.report_on_llama_70b, report) < 2e9
    with pages.visit(browser, report.as_uri()) as page:
        pages.expect(pages.viewer_of(page)).to_contain_text("q_proj")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_grouped_product_takes_the_dtypes_that_the_real_kernel_takes(dtype):
    def experts(x, w):
        return torch._grouped_mm(x, w, offs=torch.tensor([8, 16], dtype=torch.int32)).square()

    args = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in [(16, 8), (2, 8, 24)]]
    real, fake = (ax.capture(experts, args, fake=fake) for fake in (False, True))
    assert (real.exception, fake.exception) == (None, None) and fake.cost().equals(real.cost())


def test_a_module_that_is_first_met_within_vmap():
    layers = iter([nn.Linear(4, 4)] * 4)
    run = ax.capture(lambda x: torch.vmap(next(layers))(x), torch.randn(3, 4), fake=True)
    assert run.exception is None and run.cost().flops.sum() == 2 * (2 * 3 * 4 * 4)

"""`Plan.code`, pasted and run."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import ampexplore as ax


def distance(got, exact):
    return ((got.float() - exact).norm() / exact.norm()).item()


def pasted(code, model):
    scope = {"model": copy.deepcopy(model)}
    exec(code, scope)
    return scope["model"]


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "nvfp4"])
def test_a_block_format_trains_with_the_planned_error_in_any_size(format):
    model, x = nn.Sequential(nn.Linear(24, 40), nn.Linear(40, 72), nn.Linear(72, 10)), torch.randn(3, 10, 24)
    plan = ax.capture(model, x, autocast=False, loss=lambda y: y.square().sum()).what_if({"[12]": format})
    converted = pasted(plan.code, model)
    for each in (model, converted):
        each(x).square().sum().backward()
    assert distance(converted(x), model(x)) == pytest.approx(plan.rel_error, rel=0.2)
    errors = [distance(a.grad, b.grad) for a, b in zip(converted.parameters(), model.parameters(), strict=True)]
    assert plan.grad_error / 2 < max(errors) < 2 * plan.grad_error


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(48, 32), nn.Linear(32, 48, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("rates", torch.rand(32))

    def forward(self, ids):
        return self.head(self.embed(ids) * (ids[..., None] * 100 * self.rates).cos())


@pytest.mark.parametrize("mode", ["no_grad", "train"])
def test_the_rest_of_the_model_keeps_its_values_and_dtypes(mode):
    model, ids = Tied(), torch.randint(48, (2, 16))
    plan = ax.capture(model, ids, autocast=False, mode=mode).what_if("mxfp8")
    converted = pasted(plan.code, model)
    assert torch.equal(converted.rates, model.rates) and torch.equal(converted.embed.weight, model.embed.weight)
    with torch.no_grad():
        assert converted(ids).dtype == torch.float32
        assert distance(converted(ids), model(ids)) == pytest.approx(plan.rel_error, rel=0.2)
        with torch.autocast("cpu", torch.float16):
            assert converted(ids).dtype == torch.float16
    with pytest.raises(AttributeError, match="head"):
        pasted(plan.code, nn.Sequential(nn.Linear(32, 48)))


@pytest.mark.parametrize("format", ["fp8", "mxfp8"])
@pytest.mark.parametrize("mode", ["no_grad", "train"])
def test_the_kernel_gets_only_sizes_that_cuda_takes(format, mode, monkeypatch):
    sizes = []

    def scaled_mm(a, b, *scales, out_dtype, **options):
        sizes.extend([a.shape[1], *b.shape])
        return torch.zeros(len(a), b.shape[1], dtype=out_dtype)

    model, x = nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 10)), torch.randn(30, 64)
    code = ax.capture(model, x, autocast=False, mode=mode).what_if(format).code
    converted = pasted(code.replace('device.type == "cuda" and', "True or"), model)
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    with torch.set_grad_enabled(mode == "train"):
        y = converted(x)
    if mode == "train":
        y.sum().backward()
    assert y.shape == (30, 10) and sizes and all(size % 16 == 0 for size in sizes)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.own, self.hooked, self.pruned, self.lender = Doubled(32, 32), *(nn.Linear(32, 32) for _ in range(3))
        self.encoder = nn.TransformerEncoderLayer(32, 2, 32, 0.0, batch_first=True).eval()
        self.hooked.register_forward_hook(lambda layer, args, y: 3 * y)
        prune.l1_unstructured(self.pruned, "weight", 0.5)

    def forward(self, x):
        return self.lender(self.pruned(self.hooked(self.own(self.encoder(x))))) @ self.lender.weight


@pytest.mark.parametrize("format", ["fp8", "mxfp8"])
def test_what_a_layer_adds_to_linear_is_kept(format):
    model, x = Unusual(), torch.randn(2, 16, 32)
    plan = ax.capture(model, x, autocast=False, mode="no_grad").what_if(format)
    with torch.no_grad():
        wanted, encoded = model(x), model.encoder(x)
        exec(plan.code, {"model": model})
        assert distance(model(x), wanted) < 1.2 * plan.rel_error
        assert distance(model.encoder(x), encoded) > 1e-3

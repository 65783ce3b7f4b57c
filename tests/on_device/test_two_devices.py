"""A model that is split over two GPUs, as `device_map` splits it."""

import pytest
import torch
from torch import nn
from virtual_gpu import counter

import ampexplore as ax

pytestmark = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs VIRTUAL_GPU_DEVICES=2")


def loses_digits(h):
    return (h + 3000) - 3000


class Split(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(32, 32), nn.Dropout(0.2)).to("cuda:0")
        self.second = nn.Sequential(nn.Linear(32, 32), nn.Dropout(0.2)).to("cuda:1")
        self.middle = middle

    def forward(self, x):
        return self.middle(self.second(self.first(x).to("cuda:1")))


@pytest.fixture
def x():
    return torch.randn(16, 32, device="cuda:0")


def test_each_device_has_its_own_memory(x):
    before = [counter("allocated", index).value for index in (0, 1)]
    moved = x.to("cuda:1")
    assert [torch.cuda.memory_allocated(index) - before[index] for index in (0, 1)] == [0, moved.nbytes]
    with torch.cuda.device(1):
        assert torch.ones(1, device="cuda").device == moved.device
    with pytest.raises(RuntimeError, match="cuda:0 and cuda:1"):
        x + moved


def test_a_capture_follows_both_devices_and_puts_back_both_generators(x):
    model = Split(torch.tanh)
    run = ax.capture(model, x, dtype="float16")
    with torch.autocast("cuda", torch.float16):
        plain = model(x)
    assert torch.equal(run.output, plain)
    table = run.table()
    assert list(table[table.op == "aten.addmm.default"].device) == ["cuda:0", "cuda:1"]
    assert table[table.op == "aten.tanh.default"].max_abs.item() == plain.abs().max().item()
    products = table[(table.phase == "backward") & (table.op == "aten.mm.default")]
    assert set(zip(products.module, products.device, strict=True)) == {("first.0", "cuda:0"), ("second.0", "cuda:1")}
    assert [finding for finding in run.diagnose() if finding.severity != "note"] == []


def test_a_fault_on_the_second_device_is_found_and_repaired(x):
    run, line = ax.capture(Split(loses_digits), x, dtype="float16"), loses_digits.__code__.co_firstlineno + 1
    assert [finding.line for finding in run.diagnose() if finding.severity == "error"] == [line]
    assert run.accuracy().line.iloc[0] == line
    assert run.repair().ok


@pytest.mark.slow
def test_a_llama_under_a_device_map(tmp_path):
    import transformers

    sizes = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "vocab_size": 64,
    }
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, use_cache=False)).save_pretrained(tmp_path)
    first, second = (
        ("model.embed_tokens", "model.rotary_emb", "model.layers.0"),
        ("model.layers.1", "model.norm", "lm_head"),
    )
    places = dict.fromkeys(first, 0) | dict.fromkeys(second, 1)
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path, device_map=places)
    model.model.layers[1].mlp.register_forward_hook(lambda module, args, h: loses_digits(h))
    ids = torch.randint(64, (2, 16), device="cuda:0")
    run = ax.capture(model, (ids,), {"labels": ids}, dtype="float16")
    assert set(run.table().query("op == 'aten.mm.default'").device) == {"cuda:0", "cuda:1"}
    assert run.diagnose()[0].line == loses_digits.__code__.co_firstlineno + 1

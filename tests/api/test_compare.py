"""What a `Comparison` holds, and the ways to get one: files, the command, the magic and `diagnose`."""

import copy
import json
import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import line_of
from torch import nn

import ampexplore as ax
from ampexplore.cli import main


class Block(nn.Module):
    def __init__(self, approximate="none"):
        super().__init__()
        self.up, self.down, self.approximate = nn.Linear(16, 32), nn.Linear(32, 16), approximate

    def forward(self, x):
        hidden = F.gelu(self.up(x) * 3, approximate=self.approximate)
        return x + self.down(hidden)


def ported(blocks=3, at=1):
    """Two models with the same weights, of which one block has another GELU."""
    torch.manual_seed(0)
    model = nn.Sequential(*(Block() for _ in range(blocks)))
    port = copy.deepcopy(model)
    port[at].approximate = "tanh"
    return model, port, torch.randn(8, 16)


def under(dtype, fn, *args):
    with torch.autocast("cpu", dtype):
        return fn(*args)


def apart(x, y):
    return ((x.double() - y.double()).norm() / x.double().norm()).item()


def halving(graph, _):
    for node in graph.graph.nodes:
        if node.target is torch.tanh:
            node.target = torch.sigmoid
    graph.recompile()
    return graph.forward


def test_the_figures_are_those_of_plain_torch():
    model, _, x = ported()
    found = ax.compare(
        *(ax.capture(model, x, dtype=dtype, loss=lambda y: y.square().sum()) for dtype in ("fp16", "bf16"))
    )
    outputs = [under(dtype, model, x) for dtype in (torch.float16, torch.bfloat16)]
    gradients = [torch.autograd.grad(y.square().sum(), list(model.parameters())) for y in outputs]
    assert (found.verdict, found.cause, found.places, found.closer) == ("rounding", None, [], "a")
    assert found.rel_error == pytest.approx(apart(*outputs), rel=1e-3)
    assert found.grad_error == pytest.approx(apart(*(torch.cat([g.flatten() for g in one]) for one in gradients)), 1e-3)


def test_the_table_shows_the_gap_open_in_float32():
    model, port, x = ported()
    found = ax.compare(ax.capture(model, x, mode="no_grad"), ax.capture(port, x, mode="no_grad"))
    table = found.table()
    (at,) = table.index[table.parts]
    assert (table.module[at], table.call[at], table.line[at]) == ("1", "gelu", line_of(Block.forward, "F.gelu"))
    assert table.float32_gap[:at].max() == 0 and table.dtype_b[at] == "bfloat16"
    assert table.float32_gap.iloc[-1] == pytest.approx(apart(model(x), port(x)), rel=0.4)
    assert found.notes[0].startswith("The runs differ in logic, first at `gelu` in 1 (") and "F.gelu(" in repr(found)
    assert found.notes[0].endswith("There, `approximate` is 'none' in a and 'tanh' in b.")


def test_comparing_changes_nothing():
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout())
    x = torch.randn(6, 4)
    a, b = ax.capture(model, x), ax.capture(torch.compile(model, backend="aot_eager"), x)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert ax.compare(a, b).verdict != "differs"
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state()) and model[0].weight.grad is None
    assert torch.get_default_dtype() is torch.float32


def test_what_has_no_counterpart_is_named_or_refused():
    x = torch.randn(4, 8)
    one = ax.capture(lambda x: {"y": x.exp()}, x)
    found = ax.compare(one, ax.capture(lambda x: {"y": x.exp(), "extra": x.sum(0)}, x))
    assert "that could be paired" in found.notes[0] and "['extra']" in found.notes[1]
    with pytest.raises(ValueError, match=r"cannot be matched.*\[4, 8\].*\[3, 5\]"):
        ax.compare(one, ax.capture(lambda x: {"y": x[:3, :5]}, x))
    with pytest.raises(TypeError, match="b must be a capture"):
        ax.compare(one, x)


def test_a_side_that_raises_is_no_agreement():
    def add(x, total):
        return total.index_add(0, torch.arange(4), x @ x)

    args = torch.eye(4), torch.zeros(4, 4)
    found = ax.compare(ax.capture(add, args, autocast=False), ax.capture(add, args))
    assert (found.verdict, found.cause, found.places[0].line) == ("differs", "precision", line_of(add, "index_add"))


def test_a_step_that_does_not_repeat_is_refused():
    model, batches = nn.Linear(8, 8), iter(torch.randn(50, 4, 8))
    a, b = (ax.capture(lambda: model(next(batches)), dtype=dtype) for dtype in ("fp16", "bf16"))
    with pytest.raises(ax.StaleCapture, match="does not repeat"):
        ax.compare(a, b)


@pytest.mark.parametrize("mode", ["no_grad", "train"])
def test_files_give_the_verdict_of_their_captures(tmp_path, mode):
    model, port, x = ported()
    runs = {"model": (model, "bf16"), "again": (model, "bf16"), "half": (model, "fp16"), "port": (port, "bf16")}
    live = {name: ax.capture(fn, x, dtype=dtype, mode=mode) for name, (fn, dtype) in runs.items()}
    saved = {name: ax.load(run.save(tmp_path / f"{name}.ampx", sketches=True)) for name, run in live.items()}
    assert ax.compare(saved["model"], saved["again"]).verdict == "identical"
    found = ax.compare(saved["model"], saved["half"])
    assert found.verdict == "rounding"
    assert found.rel_error == pytest.approx(apart(live["model"].output, live["half"].output), rel=0.7)
    for other in (saved["port"], live["port"], ax.load(saved["port"].save(tmp_path / "copy.ampx"))):
        found = ax.compare(saved["model"], other)
        assert (found.cause, found.places[0].module, found.places[0].call) == ("logic", "1", "gelu")
    with pytest.raises(ValueError, match=r"Side b has no values.*sketches=True"):
        ax.compare(saved["model"], ax.load(live["port"].save(tmp_path / "bare.ampx")))


def test_a_files_size_does_not_grow_with_the_tensors(tmp_path):
    small, large = (
        ax.capture(nn.Linear(n, n), torch.randn(n, n)).save(tmp_path / f"{n}", sketches=True) for n in (8, 512)
    )
    assert large.stat().st_size < 1.2 * small.stat().st_size


def test_the_command_needs_no_torch(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model, port, x = ported()
    for name, fn in (("a", model), ("b", port)):
        ax.capture(fn, x, mode="no_grad").save(f"{name}.ampx", sketches=True)
    code = "import sys; sys.modules['torch'] = None; from ampexplore.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", code, "compare", "a.ampx", "b.ampx", "--json", "--html"]
    done = subprocess.run(command, capture_output=True, text=True)
    said = json.loads(done.stdout)
    assert (done.returncode, said["cause"], said["places"][0]["module"]) == (1, "logic", "1")
    assert "differ in logic" in (tmp_path / "ampexplore-comparison.html").read_text()
    assert main(["compare", "a.ampx", "a.ampx"]) == 0 and "identical" in capsys.readouterr().out
    assert main(["compare", "a.ampx", "b.ampx", "--html", "b.ampx"]) == 2 and "overwrite" in capsys.readouterr().err


@pytest.mark.parametrize("layers", [4, 32])
def test_a_backends_fault_takes_few_compilations(layers):
    compilations = []

    def backend(graph, inputs):
        compilations.append(graph)
        return halving(graph, inputs)

    def deep(x):
        for layer in range(layers):
            x = torch.tanh(x) if layer == 3 else x.roll(1) + 0.01
        return x

    x = torch.randn(64)
    found = ax.compare(*(ax.capture(fn, x, mode="no_grad") for fn in (deep, torch.compile(deep, backend=backend))))
    assert (found.cause, found.places[0].call, found.places[0].side) == ("compiler", "tanh", "b")
    assert len(compilations) <= 2 + math.ceil(math.log2(2 * layers))


def test_diagnose_runs_the_users_backend():
    def squash(x):
        y = x * 2
        return torch.tanh(y) + 1

    def widening(graph, _):
        return lambda *args: [output.double() for output in graph(*args)]

    x = torch.randn(32)
    wrong, wide, right = (
        ax.capture(torch.compile(squash, backend=backend), x, mode="no_grad").diagnose()
        for backend in (halving, widening, "aot_eager")
    )
    assert (wrong[0].check, wrong[0].line) == ("compile-result-differs", line_of(squash, "tanh"))
    assert wide[0].check == "compile-dtype-differs" and "float64" in wide[0].message
    assert not right


@pytest.mark.slow
def test_a_cast_that_inductor_skips_is_blamed_on_it():
    def split(x):
        upper = x.bfloat16()
        return upper, x - upper.float()

    x, settings = torch.randn(16, 16), {"mode": "no_grad", "autocast": False}
    finding = ax.capture(torch.compile(split), x, **settings).diagnose()[0]
    assert finding.check == "compile-result-differs" and "emulate_precision_casts" in finding.fix and finding.confirmed
    assert all(finding.severity == "note" for finding in ax.capture(split, x, **settings).diagnose())


def test_diff_says_that_it_compares_no_values():
    model, _, x = ported()
    found = ax.diff(ax.capture(model, x, autocast=False, rules="cuda"), ax.capture(model, x, rules="cuda"))
    assert repr(found).startswith("float32, autocast=False against float16") and "no values" in repr(found)


@pytest.mark.slow
def test_smollm2(pretrained):
    import transformers

    name = pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    text = "The lighthouse keeper climbed the stairs twice a night, to wind the clock."
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :12]

    def loaded(attention):
        options = {"dtype": torch.bfloat16, "attn_implementation": attention}
        return transformers.AutoModelForCausalLM.from_pretrained(name, **options).eval()

    def logits_of(model):
        return ax.capture(lambda ids: model(ids, use_cache=False).logits, ids, mode="no_grad", autocast=False)

    def decode(ids):
        cache = transformers.DynamicCache()
        return torch.cat([sdpa(piece, past_key_values=cache).logits for piece in ids.split(1, 1)], 1)

    sdpa, other = loaded("sdpa"), loaded("eager")
    whole = logits_of(sdpa)
    for run in (
        logits_of(other),
        ax.capture(decode, ids, mode="no_grad", autocast=False),
        logits_of(torch.compile(sdpa)),
    ):
        assert (found := ax.compare(whole, run)).verdict == "rounding", found
    other = loaded("sdpa")
    other.model.layers[0].input_layernorm.variance_epsilon = 1e-6
    found = ax.compare(whole, logits_of(other))
    assert found.cause == "logic" and all(p.module.endswith("layers.0.input_layernorm") for p in found.places), found

"""Dynamo's and AOTAutograd's stages."""

import pytest
import torch
from helpers import COMPILED, dtypes_in, line_of, one, rows
from models import build, slow_but
from torch import fx, nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

import ampexplore as ax
from ampexplore import progress


def run_node_by_node(model, args, kwargs, stage):
    """Compile with plain torch, and note what each node of the stage's graphs really returns."""
    graphs = []

    def noting(module, _):
        seen = {}
        graphs.append(seen)

        class Noting(fx.Interpreter):
            def run_node(self, node):
                result = super().run_node(node)
                if node.op != "output" and dtypes_in(result):
                    seen[node.name] = dtypes_in(result)
                return result

        return Noting(module).run

    def compiler(name):
        return lambda module, inputs: make_boxed_func(noting(module, inputs) if name == stage else module.forward)

    forward = compiler("aot_inference" if stage == "aot_inference" else "aot_forward")
    aot = aot_autograd(fw_compiler=forward, bw_compiler=compiler("aot_backward"))
    torch._dynamo.reset()
    with torch.autocast("cpu", dtype=torch.bfloat16), torch.set_grad_enabled(stage != "aot_inference"):
        output = torch.compile(model, backend=noting if stage == "dynamo" else aot, dynamic=False)(*args, **kwargs)
    if stage == "aot_backward":
        getattr(output, "loss", output).backward()
        graphs.reverse()
    torch._dynamo.reset()
    return graphs


@pytest.mark.parametrize("name", slow_but("conv_net"))
def test_dtypes_equal_those_of_running_each_graph_node_by_node(name):
    model, args, kwargs = build(name)
    run = ax.capture(model, args, kwargs, dtype="bf16")
    for stage in COMPILED:
        table = run.table(stage)
        assert table.attrs["status"] == "ok"
        recorded = [
            {row.fx_node: row.out_dtypes for row in graph.itertuples() if row.out_dtypes}
            for _, graph in table.groupby("graph")
        ]
        assert recorded == run_node_by_node(model, args, kwargs, stage), stage
        assert [isinstance(module, fx.GraphModule) for module in run.fx(stage)] == [True] * len(recorded)


def test_stages_are_captured_on_first_use_with_progress():
    calls, said = [], []
    run = ax.capture(lambda x: (calls.append(1), x.sin())[1], torch.ones(2, requires_grad=True))
    assert (len(calls), run.stages) == (1, ("eager", *COMPILED, "compiled_autograd", "inductor"))
    with progress.sent_to(said.append):
        for stage in COMPILED[:3]:
            run.table(stage)
    assert len(calls) == 2
    assert any("tracing with dynamo" in step for step in said)


def test_parameters_have_their_real_names_and_saved_tensors_their_bytes():
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2, bias=False))
    run = ax.capture(model, torch.randn(4, 8), dtype="bf16")
    for stage in ("dynamo", "aot_forward", "aot_inference"):
        names = {row.name for row in rows(run.table(stage), op="placeholder")}
        assert names == {"input", "0.weight", "0.bias", "2.weight"}
    saved = {(row.dtype, row.shape, row.bytes) for row in run.saved_tensors("aot_backward").itertuples()}
    assert saved == {("bfloat16", (4, 8), 64), ("bfloat16", (4, 16), 128), ("bfloat16", (16, 2), 64)}
    assert {"input", "2.weight"} < set(run.saved_tensors("aot_backward").name)


def test_tuple_outputs():
    run = ax.capture(lambda x: x.max(0)[1], torch.randn(2, 2), mode="no_grad")
    for stage in ("dynamo", "aot_inference"):
        table = run.table(stage)
        assert one(table, kind="op").out_dtypes == ("float32", "int64")
        last = table.iloc[-1]
        assert (last.in_dtypes, last.out_dtypes, last.reason) == (("int64",), ("int64",), None)


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 2)

    def forward(self, x):
        x = self.first(x)
        if x.sum() > -1e9:
            x = self.second(x).sin()
        return x


def test_graph_breaks_have_a_reason_and_a_line():
    run = ax.capture(nn.Sequential(nn.Identity(), Broken()), torch.ones(2, 2))
    found = one(run.graph_breaks())
    assert (found.file, found.line) == (__file__, line_of(Broken, "if x.sum()"))
    assert "Data-dependent branching" in found.reason
    table = run.table("aot_forward")
    assert [(row.graph, row.module) for row in rows(table, op="aten.addmm.default")] == [
        (0, "1.first"),
        (1, "1.second"),
    ]
    assert one(table, op="aten.sin.default").module == "1"
    assert len(run.fx("aot_backward")) == 2


def test_an_lstm_is_skipped_and_the_stage_says_why():
    run = ax.capture(nn.LSTM(2, 2), torch.ones(3, 2), autocast=False)
    for stage in COMPILED:
        with pytest.warns(UserWarning, match="Dynamo skipped.*LSTM"):
            table = run.table(stage)
        assert (len(table), table.attrs["status"]) == (0, "skipped")
    assert "Dynamo skipped" in str(run)


def test_layers_around_an_lstm():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.rnn, self.head = nn.Linear(2, 2), nn.LSTM(2, 2), nn.Linear(2, 2)

        def forward(self, x):
            return self.head(self.rnn(self.stem(x))[0])

    notes = " ".join(ax.capture(Tagger(), torch.ones(3, 2), autocast=False).notes("dynamo"))
    assert "skipped" in notes or "ran outside these graphs" in notes  # Newer versions compile around it.
    assert "LSTM" in notes


def test_a_stage_that_fails_says_why_and_the_others_stand():
    @torch.library.custom_op("ampexplore_tests::no_derivative", mutates_args=())
    def no_derivative(x: torch.Tensor) -> torch.Tensor:
        return x.sin()

    no_derivative.register_fake(torch.empty_like)
    run = ax.capture(lambda x: no_derivative(x) * 2, torch.ones(2, requires_grad=True))
    with pytest.warns(UserWarning, match="no autograd formula"):
        assert run.table("aot_forward").attrs["status"] == "failed"
    assert [run.table(stage).attrs["status"] for stage in ("dynamo", "aot_inference")] == ["ok", "ok"]


def test_a_graph_that_raises_when_run_marks_its_node():
    def fn(x, mask):
        x = x @ x
        return x.masked_fill(mask, -1e9)

    run = ax.capture(fn, (torch.ones(2, 2), torch.eye(2).bool()), dtype="fp16", mode="no_grad")
    for stage in ("dynamo", "aot_inference"):
        with pytest.warns(UserWarning, match=f":{line_of(fn, 'masked_fill')}: value cannot be converted"):
            assert run.table(stage).dropna(subset="error").call.tolist() == ["masked_fill"]


def test_backward_twice_through_one_graph():
    def step(x):
        loss = (x @ x).sin().sum()
        loss.backward(retain_graph=True)
        loss.backward()

    assert ax.capture(step, torch.ones(2, 2, requires_grad=True)).table("aot_backward").attrs["status"] == "ok"


def test_twenty_captures_of_one_function():
    def fn(x):
        x = x @ x
        torch._dynamo.graph_break()
        return x.sin()

    for size in range(1, 21):
        run = ax.capture(fn, torch.ones(size, size, requires_grad=True))
        assert [len(run.fx(stage)) for stage in COMPILED] == [2] * 4
        assert one(run.table("aot_forward"), op="aten.sin.default").out_shapes == ((size, size),)


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
@pytest.mark.parametrize(("device", "rules"), [("cpu", None), ("cuda", None), ("cuda", "cuda"), ("cpu", "cuda")])
def test_a_function_that_opens_its_own_region(device, rules):
    def product(a):
        with torch.autocast(device):
            return a @ a

    def nothing():
        with torch.autocast(device):
            pass

    expected = "float16" if rules else "bfloat16" if device == "cpu" else "float32"
    run = ax.capture(product, torch.ones(2, 2, requires_grad=True), autocast=False, rules=rules)
    for stage in ("eager", "dynamo", "aot_forward", "aot_inference"):
        row = one(run.table(stage), call="matmul", kind="op")
        assert (row.out_dtypes, row.autocast) == ((expected,), None if expected == "float32" else expected)
    assert {row.out_dtypes for row in rows(run.table("aot_backward"), op="aten.mm.default")} == {(expected,)}
    assert ("does nothing to tensors on cpu" in " ".join(run.notes())) == (expected == "float32")

    for args in ((), (torch.ones(2, requires_grad=True),)):
        empty = ax.capture(lambda *_: nothing(), args, rules=rules)
        assert empty.exception is None
        for stage in empty.stages:
            assert len(empty.table(stage)) == 0
            assert {"No tensor op ran.", "No backward op ran."} & set(empty.notes(stage))


def test_the_result_of_torch_compile():
    compiles = []

    def backend(module, _):
        compiles.append(module)
        return module.forward

    model = nn.Sequential(nn.Linear(2, 2))
    for compiled in (
        torch.compile(model, backend=backend),
        torch.compile(lambda x: model(x), backend=backend, fullgraph=True),
    ):
        run = ax.capture(compiled, torch.ones(2, 2))
        assert one(run.table("aot_forward"), op="aten.addmm.default").module == "0"
        assert compiles == []
        compiled(torch.ones(2, 2))
        assert len(compiles) == 1
        compiles.clear()


def test_a_stage_says_when_the_model_has_changed_since():
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
    run = ax.capture(model, torch.ones(2))
    model.eval()
    assert "have changed since the eager stage" in " ".join(run.notes("dynamo"))

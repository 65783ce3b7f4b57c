"""`%ampgraph` and the widget's Python side, in a real IPython shell."""

import pytest
import torch
import traitlets
from helpers import one
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from ipywidgets import HBox, Widget
from torch import nn

import ampexplore as ax
from ampexplore.view.display import with_code


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.chdir(tmp_path)
    shell = InteractiveShell.instance()
    shell.run_line_magic("load_ext", "ampexplore")
    shell.user_ns.update(torch=torch, model=nn.Sequential(nn.Linear(2, 2)), x=torch.ones(2, 2))
    yield shell
    shell.restore_sys_module_state()
    InteractiveShell.clear_instance()


def ampgraph(shell, line):
    with capture_output() as shown:
        shell.run_line_magic("ampgraph", f"--out run {line}")
    return shell.user_ns.get("run"), shown


def test_an_op_is_checked_against_its_reference(shell):
    shell.user_ns.update(op=lambda x: 2 * x.flip(0), plain=lambda x: x + x, x=torch.randn(3, 2))
    check, shown = ampgraph(shell, "--check --against plain op(x)")
    assert [finding.check for finding in check.findings] == ["op-values"]
    assert shown.outputs[0].data["text/plain"] == repr(check)
    for line in ("--check --dtype fp16 op(x)", "--check --against plain(x) op(x)", "--check op"):
        with pytest.raises(UsageError):
            ampgraph(shell, line)


def test_a_call_with_flags(shell, tmp_path):
    run, shown = ampgraph(shell, "--dtype fp16 --mode=no_grad --html 'my report.html' model(**{'input': x})")
    assert (run.output.dtype, run.stages[:3]) == (torch.float16, ("eager", "dynamo", "aot_inference"))
    assert (tmp_path / "my report.html").read_text().startswith("<!doctype html>")
    (output,) = shown.outputs
    assert output.data == {"text/plain": str(run)}  # This shell has no kernel, and so no widgets.


@pytest.mark.parametrize(
    "line", ["model(next(batches))", "model(next(batches)).sum()", "torch.sub(model(*[next(batches)]), 1)"]
)
def test_arguments_are_evaluated_once(shell, line):
    batches = shell.user_ns["batches"] = iter([torch.ones(2, 2), "second"])
    run, _ = ampgraph(shell, line)
    for stage in ("eager", "aot_forward"):
        assert one(run.table(stage), op="aten.addmm.default").module == "0"
    assert next(batches) == "second"


@pytest.mark.parametrize("line", ["x @ x", "-x @ x", "torch.relu(x @ x)", "[a @ x for a in (x,)][0]", "(x @ x).T"])
def test_any_expression(shell, line):
    run, _ = ampgraph(shell, line)
    shell.user_ns["x"] = None
    for stage in ("eager", "aot_inference"):
        assert one(run.table(stage), op="aten.mm.default").out_dtypes == ("bfloat16",)


def test_an_argument_computed_outside_the_capture_is_noted(shell):
    shell.user_ns["encode"] = lambda x: shell.user_ns["model"](x)
    assert "computed before the capture" in str(ampgraph(shell, "torch.relu(encode(x))")[0])


def test_lines_of_notebook_cells(shell):
    shell.run_cell("def square(a):\n    b = a + 1\n    return b @ b", store_history=True)
    run, _ = ampgraph(shell, "square(x)")
    for stage in ("eager", "dynamo"):
        assert one(run.table(stage), call="matmul", kind="op").line == 3
    site = run._captured.recording.stages["eager"].nodes[-1].call.site
    assert (run._captured.recording.place(site), run._captured.recording.code(site)) == ("In[1]:3", "return b @ b")


@pytest.mark.parametrize("against", ["model(batch['x'])", "'model(x + 0)'", "\"model(batch[ 'x' ])\""])
def test_against_compares_two_expressions(shell, tmp_path, against):
    shell.user_ns["batch"] = {"x": shell.user_ns["x"]}
    assert ampgraph(shell, f"--against {against} model(x)")[0].verdict == "identical"
    found, shown = ampgraph(shell, f"--html gaps.html --against={against} model(x) * 2")
    assert found.cause == "logic" and "<svg" in shown.outputs[0].data["text/html"]
    assert with_code(found.notes[0]).markup in (tmp_path / "gaps.html").read_text(encoding="utf-8")
    with pytest.raises(UsageError, match="Quote one that has spaces"):
        ampgraph(shell, "--against torch.add(x, x) model(x)")


def test_loss_and_scale(shell):
    seen = []
    shell.user_ns.update(total=torch.sum, w=torch.ones(2, requires_grad=True))
    shell.user_ns["w"].register_hook(seen.append)
    ampgraph(shell, "--no-autocast --loss total --loss-scale 2**3 w * 2")
    assert seen[0].tolist() == [16, 16]


def test_static_output_needs_no_kernel(shell):
    (output,) = ampgraph(shell, "--static model(x)")[1].outputs
    assert set(output.data) == {"text/html", "text/plain"}
    assert '<iframe sandbox="allow-scripts' in output.data["text/html"]


def test_help_covers_every_flag(shell):
    text = ampgraph(shell, "--help")[1].stdout
    assert all(flag in text for flag in ("--dtype", "--rules", "--mode", "--html", "--out", "--static"))
    assert text.strip() == shell.find_line_magic("ampgraph").__doc__.strip()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "give a call"),
        ("--dtype fp8 model(x)", "'float16'"),
        ("--mode eval model(x)", "no_grad"),
        ("--colour model(x)", "unrecognized arguments: --colour"),
        ("--out 1a model(x)", "variable's name"),
        ("--html nowhere/r.html model(x)", "no folder"),
        ("model(x) --dtype fp16", "flags go before"),
        ("model(x", "not a Python expression"),
        ("model(x) --fake", "flags go before"),
        ("# model(x)", "give a call"),
        ("model", r"runs nothing by itself.*%ampgraph model\(x\)"),
        ("model[0].forward", r"runs nothing by itself.*%ampgraph model\[0\].forward\(x\)"),
        ("x", "runs nothing by itself"),
        ("modle(x)", "'modle' is not defined. Did you mean 'model'"),
        ("[model(a) for a in (x, y)][0].sum()", "'y' is not defined"),
        ("--loss totl model(x)", "'totl' is not defined"),
        ("--dtype fp32 model(x)", "pass --no-autocast"),
        ("--loss x model(x)", "--loss must be a function"),
        ("--loss-scale 0 model(x)", "--loss-scale must be a positive"),
        ("model(x.to('meta'))", "Pass --fake to"),
    ],
)
def test_mistakes(shell, line, words):
    with pytest.raises(UsageError, match=words):
        ampgraph(shell, line)


@pytest.mark.parametrize("ending", ["  # with --dtype fp16, it's worse", "#--fake", ";", "; # done"])
def test_what_follows_the_expression(shell, ending):
    shell.user_ns["batch"] = {"# --fake": torch.ones(2, 2)}
    run, _ = ampgraph(shell, f"x @ batch['# --fake']{ending}")
    assert "x @ batch['# --fake']: bfloat16 autocast" in str(run)
    assert run.output.tolist() == [[2, 2], [2, 2]]


def test_notes_name_flags(shell):
    text = " ".join(str(ampgraph(shell, "model(x)")[0]).split())
    assert "Pass --loss to use your own" in text and "--rules cuda imitates" in text


@pytest.mark.parametrize(
    ("cell", "error"),
    [
        ("%ampgraph model.encodr(x)", AttributeError),
        ("%ampgraph model({}['ids'])", KeyError),
        ("%%ampgraph\ny = x + 1\nmodle(y)", NameError),
    ],
)
def test_a_traceback_begins_at_the_users_line(shell, cell, error, monkeypatch):
    printed = []
    monkeypatch.setattr(shell, "_showtraceback", lambda kind, value, lines: printed.extend(lines))
    shell.run_line_magic("colors", "nocolor")
    with capture_output():
        assert isinstance(shell.run_cell(cell, store_history=True).error_in_exec, error)
    text = "\n".join(printed)
    assert cell.split()[-1] in text
    assert [file for file in ("magic.py", "expression.py", "interactiveshell.py") if file in text] == []


def test_the_widgets_traits():
    run = ax.capture(nn.Linear(2, 2), torch.ones(2))
    explorer = run.explore()
    assert isinstance(HBox([explorer, run.graph(), run.flow("dynamo")]), Widget)
    explorer.selected = run.table("aot_backward").id.iloc[-1]
    assert explorer.stage == "aot_backward"
    for trait in ("selected", "stage", "view"):
        with pytest.raises(traitlets.TraitError):
            setattr(explorer, trait, "nonsense")


STEP = """\
with torch.autocast("cuda", torch.float16):
    loss = model(x).softmax(-1)[0, 0]
loss.backward()
optimizer.step()
"""


def test_a_cell_with_replay_can_be_measured_and_keeps_its_update(shell):
    model = shell.user_ns["model"]
    shell.user_ns["optimizer"] = torch.optim.SGD(model.parameters(), 1.0)
    with capture_output():
        shell.run_cell(f"%%ampgraph --replay --rules cuda --out run\n{STEP}", store_history=True).raise_error()
    updated = model[0].weight.detach().clone()
    assert 0 < shell.user_ns["run"].accuracy().attrs["grad_error"] < 0.1
    assert torch.equal(model[0].weight, updated)


def test_a_cell_is_recorded_and_its_effects_stand(shell, tmp_path):
    model = shell.user_ns["model"]
    shell.user_ns["optimizer"] = torch.optim.SGD(model.parameters(), 1.0)
    before = model[0].weight.detach().clone()
    with capture_output() as shown:
        result = shell.run_cell(f"%%ampgraph --rules CUDA --out run --html r.html\n{STEP}", store_history=True)
    result.raise_error()
    run = shell.user_ns["run"]
    assert torch.equal(model[0].weight, before - model[0].weight.grad) and "loss" in shell.user_ns
    row = one(run.table(), op="aten._softmax.default")
    assert (row.out_dtypes, row.line, run._captured.recording.sources[row.file].label) == (("float32",), 3, "In[1]")
    assert set(run.table().phase) == {"forward", "backward", "optimizer"}
    assert len(shown.outputs) == 1 and (tmp_path / "r.html").exists()


@pytest.mark.parametrize("start", ["%%ampgraph --out run\n\n", "\n%%ampgraph --out run # --fake\n \n\n"])
def test_blank_lines_at_the_top_of_a_cell_are_counted(shell, start):
    with capture_output():
        shell.run_cell(f"{start}y = x @ x", store_history=True).raise_error()
    assert one(shell.user_ns["run"].table(), op="aten.mm.default").line == start.count("\n") + 1


@pytest.mark.parametrize(
    ("last", "value"), [("y.sum().item()  # ;", 8), ("y.sum();  # quiet", None), ("z = y.sum()", None)]
)
def test_a_cells_last_value_is_its_result(shell, last, value):
    with capture_output():
        assert shell.run_cell(f"%%ampgraph --out run\ny = x @ x\n{last}", store_history=True).result == value
    assert one(shell.user_ns["run"].table(), call="sum").line == 3


def test_a_cell_that_raises_is_shown_and_still_raises(shell):
    with capture_output() as shown, pytest.raises(RuntimeError, match="same dtype"):
        shell.run_cell_magic("ampgraph", "--out run", "y = x + 1\ny @ y.half()")
    assert one(shell.user_ns["run"].table(), op="aten.mm.default").line == 3
    assert shown.outputs[0].data["text/plain"] == str(shell.user_ns["run"])


@pytest.mark.parametrize(("line", "words"), [("--dtype fp16", "--dtype does not apply"), ("model(x)", "next one")])
def test_mistakes_in_a_cell_magic(shell, line, words):
    with pytest.raises(UsageError, match=words):
        shell.run_cell_magic("ampgraph", line, "ran = True")
    assert "ran" not in shell.user_ns


def test_a_missing_import_is_named(shell):
    with capture_output() as shown, pytest.raises(NameError):
        shell.run_cell_magic("ampgraph", "", "@custom_fwd(device_type='cpu')\ndef forward(ctx): ...")
    assert "from torch.amp import" in shown.stderr


def test_fake(shell):
    shell.user_ns["huge"] = nn.Linear(2, 2**34, device="meta")
    run, _ = ampgraph(shell, "--fake huge(x)")
    assert one(run.table(), op="aten.addmm.default").out_shapes == ((2, 2**34),)

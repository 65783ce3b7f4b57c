"""Patches of files as people save them, and what is said of them."""

import json
import runpy
import shutil
import subprocess
import textwrap

import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell

import ampexplore as ax
from ampexplore import cli
from ampexplore.view.redaction import redacted

ANGLE = "    angle = x @ (x[:1] / 5700)  # 角度\n"
ROTARY = f"""\
import torch; x = torch.arange(4000.0, 4016)[:, None]
def fn(x):
{ANGLE}    return angle.cos()
"""
SQUARES = """\
import torch
x = torch.tensor([300.0, 4.0]).half()
def fn(x):
    größe = "é"; power = (x * x).mean()
    return x * power.rsqrt()
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def captured(file, dtype="fp16", **settings):
    names = runpy.run_path(str(file))
    return ax.capture(names["fn"], (names["x"],), dtype=dtype, mode="no_grad", **settings)


def saved(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(source if isinstance(source, bytes) else textwrap.dedent(source).encode())
    return path


def applied(patch, file, folder=".", command=("git", "apply", "-")):
    subprocess.run(command, input=patch.encode(), check=True, cwd=folder, capture_output=True)
    return runpy.run_path(str(file))


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("    ", "\t").encode(),
        lambda text: text.replace("    ", "  ").rstrip().encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("def ", "\f\ndef ").encode(),
    ],
    ids=["crlf", "tabs", "no final newline", "bom", "form feed"],
)
def test_a_file_stays_as_it_was_saved(save, tmp_path):
    file = saved(tmp_path / "my módels" / "a model.py", save(ROTARY))
    patch = captured(file, "bf16").diagnose()[0].patch
    island = f"    with torch.autocast(x.device.type, enabled=False):\n    {ANGLE}"
    for command in (["git", "apply", "-"], ["patch", "-p1"]):
        if shutil.which(command[0]):
            applied(patch, saved(file, save(ROTARY)), command=command)
            assert file.read_bytes() == save(ROTARY.replace(ANGLE, island))


def test_columns_are_counted_past_other_alphabets(tmp_path):
    file = saved(tmp_path / "model.py", SQUARES)
    after = applied(captured(file).diagnose()[0].patch, file)
    assert file.read_text(encoding="utf-8") == SQUARES.replace("(x * x)", "(x.float() * x.float())")
    torch.testing.assert_close(after["fn"](after["x"]).float(), torch.tensor([1.414, 0.01885]), rtol=2e-3, atol=0)


def test_it_applies_below_the_root_of_a_repository(tmp_path, monkeypatch):
    subprocess.run(["git", "init", "-q"], check=True)
    file = saved(tmp_path / "src" / "model.py", SQUARES)
    monkeypatch.chdir(file.parent)
    applied(captured(file).diagnose()[0].patch, file)
    assert ".float()" in file.read_text(encoding="utf-8")


def test_for_a_file_outside_the_working_folder_it_says_where_to_apply_it(tmp_path, monkeypatch):
    file = saved(tmp_path / "there" / "model.py", SQUARES)
    monkeypatch.chdir(saved(tmp_path / "here" / "empty", "").parent)
    finding = captured(file).diagnose()[0]
    assert finding.confirmed.endswith(f"Apply it in {file.parent.resolve()}.")
    applied(finding.patch, file, file.parent)
    assert ".float()" in file.read_text(encoding="utf-8")


def test_a_file_that_has_changed_gets_no_patch(tmp_path):
    file = saved(tmp_path / "model.py", SQUARES)
    run = captured(file)
    saved(file, SQUARES + "\n\n\n# A remark.\n")
    assert run.diagnose()[0].patch is None

    names = runpy.run_path(str(file))
    saved(file, SQUARES.replace("(x * x)", "(x*x+0)"))  # Between the import and the capture.
    assert ax.capture(names["fn"], (names["x"],), dtype="fp16", mode="no_grad").diagnose()[0].patch is None


def test_an_installed_package_gets_no_patch_and_only_what_ran_is_confirmed(tmp_path):
    finding = captured(saved(tmp_path / "site-packages" / "model.py", SQUARES)).diagnose()[0]
    assert finding.patch is None
    assert finding.fix.startswith("Use bfloat16") and finding.fix.endswith(": convert x.")
    assert "gradient" not in finding.confirmed and finding.confirmed.startswith("With bfloat16")


def test_a_notebook_cell(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    shell = InteractiveShell.instance()
    try:
        number = shell.execution_count
        shell.run_cell(SQUARES.replace("power.rsqrt()", "torch.rsqrt(power)"), store_history=True).raise_error()
        patch = ax.capture(shell.user_ns["fn"], shell.user_ns["x"], dtype="fp16").diagnose()[0].patch
    finally:
        shell.restore_sys_module_state()
        InteractiveShell.clear_instance()
    assert patch.startswith(f"--- a/In[{number}]\n") and "power = (x.float() * x.float()).mean()" in patch


@pytest.mark.parametrize(
    ("layer", "shape"),
    [("Conv2d(8, 8, 1, bias=False)", (1, 8, 2, 2)), ("Linear(8, 8)", (2, 8)), ("ConvTranspose1d(8, 8, 1)", (1, 8, 2))],
)
def test_half_weights_are_converted_and_the_next_layer_gets_its_dtype(layer, shape, tmp_path):
    source = f"""
        from torch import full, nn
        layer, head = nn.{layer}.half(), nn.Linear({shape[-1]}, {shape[-1]}).half()
        nn.init.constant_(layer.weight, 10), nn.init.eye_(head.weight)
        x = full({shape}, 1000.0).half()
        def fn(x):
            h = layer(x) / 100
            return head(h)
    """
    file = saved(tmp_path / "model.py", source)
    run = captured(file, autocast=False)
    assert "weights in float32" in run.findings[0].fix
    after = applied(run.diagnose()[0].patch, file)
    torch.testing.assert_close(after["fn"](after["x"]), torch.full(shape, 800.0).half(), rtol=0.01, atol=0)


@pytest.mark.parametrize(
    ("formula", "fused", "values"),
    [
        ("torch.log(1 - p)", "F.logsigmoid(-x)", [12.0, -1.0]),
        ("torch.log1p(-p)", "F.logsigmoid(-x)", [12.0, -1.0]),
        ("p.log()", "F.logsigmoid(x)", [-20.0, 1.0]),
        ("torch.log(1 + torch.exp(x))", "F.softplus(x)", [20.0, 1.0]),
        ("x.exp().sum(dim=0).log()", "x.logsumexp(dim=0)", [20.0, 19.0]),
    ],
)
def test_a_stable_form_keeps_the_meaning(formula, fused, values, tmp_path):
    source = f"""
        import torch
        import torch.nn.functional as F
        x = torch.tensor({values}).half()
        def fn(x):
            p = torch.sigmoid(x)
            return {formula}
    """
    file = saved(tmp_path / "model.py", source)
    before, run = runpy.run_path(str(file)), captured(file)
    assert "logsigmoid" not in fused or "logsigmoid" in run.findings[0].fix
    after = applied(run.diagnose()[0].patch, file)
    assert file.read_text().endswith(f"return {fused}\n")
    torch.testing.assert_close(after["fn"](after["x"]).double(), before["fn"](after["x"].double()), rtol=2e-3, atol=0)


HEAD = "import torch\nfrom torch import nn\ntorch.manual_seed(0)\n"
HABITS = {
    "a lambda at the top of the file": (
        "fn = lambda h: (h * h).mean().sqrt()",
        {"(h * h)": "(h.float() * h.float())"},
    ),
    "a decorated closure with a continued line": (
        """
        def make(eps):
            @torch.no_grad()
            def norm(h: torch.Tensor, *, dim=-1):
                power: torch.Tensor = h.pow(2) \\
                    .mean(dim)
                return torch.sqrt(power + eps)
            return norm
        fn = make(1e-6)
        """,
        {"h.pow": "h.float().pow"},
    ),
    "a class method with a comprehension": (
        """
        class Norms:
            __eps = 1e-3
            @classmethod
            def of(cls, rows):
                return torch.stack([(row ** 2).sum().sqrt() + cls.__eps for row in rows])
        fn = Norms.of
        """,
        {"(row **": "(row.float() **"},
    ),
    "a call over several lines": (
        """
        def fn(q):
            return torch.matmul(
                q,  # Queries.
                q.T,
            ) / 64
        """,
        {"q,  #": "q / 64,  #", ") / 64": ")"},
    ),
    "a second fault in another function": (
        """
        def size(h):
            return (h * h).mean().sqrt()
        def fn(h):
            return size(h), torch.log(1 - torch.sigmoid(h / 40))
        """,
        {
            "(h * h)": "(h.float() * h.float())",
            "torch.log(1 - torch.sigmoid(h / 40))": "nn.functional.logsigmoid(-(h / 40))",
        },
    ),
    "a crash that hides the next": (
        """
        def fn(h):
            rows, out = torch.arange(2), torch.zeros(4, 2)
            out[rows] = h
            out[rows + 2] = h / 2
            return out
        """,
        {"= h\n": "= h.to(out.dtype)\n", "h / 2": "(h / 2).to(out.dtype)"},
    ),
}


@pytest.mark.parametrize(("source", "edits"), HABITS.values(), ids=HABITS)
def test_other_habits(source, edits, tmp_path):
    source = f"{HEAD}x = torch.tensor([[400.0, 4.0], [-3.0, 20.0]]).half()\n{textwrap.dedent(source)}"
    file = saved(tmp_path / "model.py", source)
    before = runpy.run_path(str(file))
    after = applied(captured(file).diagnose()[0].patch, file)
    for old, new in edits.items():
        source = source.replace(old, new)
    assert file.read_text() == source
    got, wanted = after["fn"](after["x"]), before["fn"](after["x"].float())
    torch.testing.assert_close(got, wanted, rtol=5e-3, atol=1e-4, check_dtype=False)


@pytest.mark.parametrize(
    ("body", "edited"),
    [
        ("last(x * (x * x).mean().rsqrt())", "last((x.float() * (x.float() * x.float()).mean().rsqrt()).to(x.dtype))"),
        ("last(x * x)", "nn.functional.linear(x.float() * x.float(), last.weight.float()).to(x.dtype)"),
    ],
    ids=["small again before the layer", "small again after it"],
)
def test_a_half_layer_around_the_fault(body, edited, tmp_path):
    source = f"""{HEAD}last = nn.Linear(2, 2, bias=False).half()
nn.init.constant_(last.weight, 0.01)
x = torch.tensor([400.0, 4.0]).half()
def fn(x):
    return {body}
"""
    file = saved(tmp_path / "model.py", source)
    run, before = captured(file, autocast=False), runpy.run_path(str(file))
    assert "Convert back before the next layer" in run.findings[0].fix
    after = applied(run.diagnose()[0].patch, file)
    assert file.read_text() == source.replace(body, edited)
    before["last"].float()
    torch.testing.assert_close(after["fn"](after["x"]), before["fn"](after["x"].float()).half(), rtol=5e-3, atol=0)


def test_it_says_so_if_one_statement_takes_other_layers_to_float32(tmp_path):
    source = f"""{HEAD}net = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(3)))
for layer, size in zip(net, (1, 1000, 0.001)):
    nn.init.constant_(layer.weight, size)
x = torch.tensor([400.0, 4.0])
def fn(x):
    return net(x)
"""
    assert "3 of 3 matrix products" in captured(saved(tmp_path / "model.py", source)).diagnose()[0].fix


def test_a_mistake_in_making_an_edit_does_not_cost_the_diagnosis(tmp_path, monkeypatch):
    monkeypatch.setattr("ampexplore.fixes.stable.proposals", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="could not make a patch for model.py:4: ZeroDivisionError"):
        finding = captured(saved(tmp_path / "model.py", SQUARES)).diagnose()[0]
    assert (finding.check, finding.patch) == ("overflow", None)


def test_a_write_is_not_lost_in_a_converted_copy(tmp_path):
    source = """
        import torch
        x = torch.tensor([300.0, 4.0]).half()
        def fn(x):
            view = x.view(-1)
            view *= view
            return view.mean().rsqrt()
    """
    finding = captured(saved(tmp_path / "model.py", source)).diagnose()[0]
    assert (finding.check, finding.patch) == ("overflow", None)


def test_a_conversion_of_what_is_returned_stays(tmp_path):
    source = SQUARES.replace(".half()", "").replace("x * power.rsqrt()", "(x * x).half()")
    finding = captured(saved(tmp_path / "model.py", source)).diagnose()[0]
    assert (finding.check, finding.patch) == ("overflow", None)


def test_a_patch_that_cures_the_run_settles_the_blame(tmp_path):
    source = """
        import torch
        first, last = (torch.nn.Linear(2, 2).half() for _ in range(2))
        x = torch.tensor([3000.0, -900.0]).half()
        def fn(x):
            h = first(x)
            power = h.pow(2).mean(0, keepdim=True)
            h = h * torch.rsqrt(power)
            return last(h)
    """
    file = saved(tmp_path / "model.py", source)
    (finding,) = captured(file, autocast=False).diagnose()
    assert (finding.check, finding.severity, finding.line) == ("overflow", "error", 7)
    assert "+    h = (h.float() * torch.rsqrt(power)).to(h.dtype)\n" in finding.patch


def test_integer_outputs_are_all_that_is_said_to_be_compared(tmp_path):
    source = SQUARES.replace("x * power.rsqrt()", "(x.float() * power.rsqrt() * 100).long().repeat(9)")
    finding = captured(saved(tmp_path / "model.py", source)).diagnose()[0]
    assert finding.patch and "integers" in finding.confirmed and "%" not in finding.confirmed


@pytest.mark.parametrize(("size", "more_runs"), [("3.0", 0), ("300.0", 9)])
def test_the_cost_in_runs_and_that_nothing_is_left_behind(size, more_runs, tmp_path, monkeypatch):
    source = SQUARES.replace("300.0", size).replace("def fn(x):", "runs = []\ndef fn(x):\n    runs.append(1)")
    names = runpy.run_path(str(saved(tmp_path / "model.py", source)))
    fn, counts = names["fn"], []
    code, known = fn.__code__, set(fn.__globals__)
    for _ in range(2):
        names["runs"].clear()
        ax.capture(fn, (names["x"],), dtype="fp16", mode="no_grad").diagnose()
        counts.append(len(names["runs"]))
        monkeypatch.setattr("ampexplore.fixes.findings.add_patches", lambda _: None)
    assert counts[0] - counts[1] == more_runs
    assert fn.__code__ is code and set(fn.__globals__) == known


def test_it_is_printed_saved_and_left_out_of_a_report_without_source(tmp_path, capsys):
    run = captured(saved(tmp_path / "model.py", SQUARES))
    found, edit = run.diagnose(), "x.float() * x.float()"
    assert edit in repr(found) and edit in found._repr_html_()
    assert ax.load(run.save("run.ampx")).findings[0].patch == found[0].patch
    cli.main(["show", "run.ampx", "--json"])
    assert json.loads(capsys.readouterr().out)["findings"][0]["patch"] == found[0].patch
    bare, findings = redacted(run._captured.recording)
    assert edit not in repr((bare.diagnosis, findings))

import json
import os
import re
import runpy
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from helpers import TESTS, all_same_bits, one, rows
from torch import nn

import ampexplore as ax
from ampexplore import cli
from ampexplore.monitor import step_finder
from ampexplore.monitor.as_main import run_as_main

SCRIPTS = TESTS / "scripts"
SETUP = """\
import os, sys, torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.2))
optimizer = torch.optim.Adam(model.parameters())
def forward(step):
    with torch.autocast("cpu", torch.float16):
        return model(torch.randn(step, 4)).float().square().mean()
"""
LOOP = """\
for step in range(1, 5):
    forward(step).backward()
    optimizer.step()
    optimizer.zero_grad()
    with torch.no_grad():
        forward(9)
    print("did", step)
"""


@pytest.fixture(autouse=True)
def leaves_torch_as_it_was(tmp_path, monkeypatch):
    def state():
        patched = nn.Module.__call__, torch.autocast.__enter__, torch.optim.Optimizer.__init__
        return patched, torch.autograd._engine_run_backward, signal.getsignal(signal.SIGTERM), sys.argv[:], sys.path[0]

    monkeypatch.chdir(tmp_path)
    before = state()
    yield
    assert state() == before


def run(body, *words):
    """The exit status, and the capture that was saved."""
    setup = SETUP if "optimizer" in body else SETUP.replace("optimizer = ", "# ")
    Path("train.py").write_text(setup + textwrap.dedent(body))
    saved = Path("run.ampx").absolute()
    status = cli.main(["run", "train.py", "--save", "run.ampx", *words])
    return status, ax.load(saved) if saved.exists() else None


def batch_sizes(capture):
    """The scripts here give each step a batch of its own size."""
    return [row.out_shapes[0][0] for row in rows(capture.table(), op="aten.addmm.default", phase="forward")]


@pytest.mark.parametrize("step", [1, 3, 4])
def test_the_chosen_step_is_recorded_and_the_script_is_unchanged(step, capsys):
    status, capture = run(LOOP + "torch.save(model.state_dict(), sys.argv[2])", f"--step={step}", "--", "--to", "a.pt")
    assert (status, batch_sizes(capture)) == (0, [step])
    assert list(capture.table().phase.unique()) == ["forward", "backward", "optimizer"]
    assert "did 4" in capsys.readouterr().out
    assert Path("ampexplore-report.html").read_text().startswith("<!doctype html>")
    run_as_main("train.py", ["--to", "b.pt"], False)
    assert all_same_bits(torch.load("a.pt"), torch.load("b.pt"))


LOOPS = {
    "accumulation": (
        "for size in range(1, 9):\n forward(size).backward()\n if size % 2 == 0: optimizer.step()",
        [3, 4],
    ),
    "closure": ("for step in (1, 2, 3): optimizer.step(lambda: forward(step).backward())", [2]),
    "no optimizer": (
        "for step in (1, 2, 3):\n forward(step).backward()\n model[0].weight.data -= model[0].weight.grad",
        [2],
    ),
    "an optimizer that never steps": (
        "idle = torch.optim.SGD([nn.Parameter(torch.ones(1))])\n"
        "for step in (1, 2, 3):\n forward(step).backward()\n optimizer.step()",
        [2],
    ),
    "loader with workers that call a module": (
        "def collate(sizes):\n model(torch.ones(4))\n return sizes[0]\n"
        "options = dict(num_workers=1, collate_fn=collate, multiprocessing_context='fork')\n"
        "for epoch in (1, 2):\n for step in torch.utils.data.DataLoader([epoch], **options):\n"
        "  forward(step).backward()\n  optimizer.step()",
        [2],
    ),
    "compiled": (
        "def train(step):\n forward(step).backward()\n optimizer.step()\n"
        "train = torch.compile(train, backend='eager')\nfor step in (1, 2, 3): train(step)",
        [2],
    ),
}


@pytest.mark.parametrize("loop", LOOPS)
def test_a_step_is_found_in_any_loop(loop):
    body, sizes = LOOPS[loop]
    assert batch_sizes(run(body, "--step", "2")[1]) == sizes


def test_a_step_lasts_until_every_optimizer_has_taken_it():
    body = """
        optimizer, other = torch.optim.Adam([model[0].weight]), torch.optim.SGD([model[0].bias])
        for step in (1, 2, 3):
            forward(step).backward()
            optimizer.step()
            other.step()
    """
    table = run(body, "--step", "2")[1].table()
    assert table.op.iloc[-1] == "aten.add_.Tensor" and table.out_shapes.iloc[-1] == ((4,),)
    assert len(rows(table, op="aten.addcdiv_.default")) == 1


def test_a_script_for_a_gpu_with_a_scaler_that_skips_steps():
    body = """
        model.cuda()
        scaler = torch.amp.GradScaler("cuda", init_scale=2.0**30)
        for step in (1, 2, 3):
            with torch.autocast("cuda"):
                chances = model(torch.randn(step, 4, device="cuda")).softmax(-1)
            assert chances.dtype == torch.float32
            scaler.scale(chances[0, 0]).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    """
    status, capture = run(body, "--step", "2", "--rules", "cuda")
    assert (status, batch_sizes(capture)) == (0, [2])
    assert [(step.scale, step.skipped) for step in capture._captured.recording.scaler_steps] == [(2**29, True)]
    assert one(capture.table(), op="aten._to_copy.default", call="linear", out_shapes=((4,),)).reason == "autocast"


def test_a_watch_within_a_script_follows_its_rules():
    body = """
        import ampexplore as ax, warnings
        warnings.simplefilter("ignore")
        guard = ax.watch(lambda x: model(x).softmax(-1).sum())
        for size in (1, 1e6):
            with torch.autocast("cuda"):
                guard(torch.ones(1, 4) * size).backward()
            optimizer.step()
        guard.capture.save("guard.ampx")
    """
    assert run(body, "--rules", "cuda")[0] == 0
    table = ax.load("guard.ampx").table()
    assert one(table, op="aten._softmax.default").out_dtypes == ("float32",)
    assert table.reason.iloc[0] == "autocast"


def test_findings_as_json(capfd):
    status, capture = run("print('noise'); os.write(1, b'more'); (forward(1).half() * 6e4 * 6e4).backward()", "--json")
    out, err = capfd.readouterr()
    first = json.loads(out)["findings"][0]
    assert (status, first["severity"], first["line"], Path(first["file"]).name) == (1, "error", 9, "train.py")
    assert "noise" in err and "more" in err
    assert cli.main(["show", "run.ampx", "--json"]) == 1
    assert json.loads(capfd.readouterr().out)["findings"][0] == first
    assert first["message"] == capture.findings[0].message


def test_a_crash_within_the_step_is_reported(capsys):
    status, capture = run("os.mkdir('elsewhere'); os.chdir('elsewhere')\nmodel(torch.ones(1, 4).half())")
    assert (status, capture.findings[0].line) == (1, 10)
    assert Path("../ampexplore-report.html").exists()
    err = capsys.readouterr().err
    assert 'train.py", line 10' in err and "runpy" not in err and "script.py" not in err


@pytest.mark.parametrize(
    ("ending", "step", "words"),
    [
        ("raise KeyError('late')", 2, "failed after this step, with KeyError"),
        ("raise KeyError('early')", 9, "Record that one with --step 5"),
        ("sys.exit(7)", 9, "failed after 4 steps"),
        ("forward(1); {}['within']", 5, "KeyError"),
        ("def broken(:", 1, "SyntaxError"),
    ],
)
def test_any_other_crash_leaves_a_report_and_its_own_status(ending, step, words):
    status, capture = run(LOOP + ending, "--step", str(step))
    assert status == 3 and words in " ".join(str(capture).split())
    assert Path("ampexplore-report.html").exists()


def test_a_script_that_is_terminated_within_the_step():
    status, capture = run("forward(3)\nimport signal; signal.raise_signal(signal.SIGTERM)\nforward(4)")
    assert (status, batch_sizes(capture)) == (3, [3])


def test_stop(capsys):
    assert run(LOOP, "--step", "2", "--stop")[0] == 0
    assert capsys.readouterr().out.count("did") == 1


def test_a_step_that_never_ends_is_cut_short(monkeypatch):
    monkeypatch.setattr(step_finder, "MOST_MODULE_CALLS", 10)
    status, capture = run("for _ in range(50): forward(1)")
    assert status == 0 and len(batch_sizes(capture)) < 5 and "No step had ended" in str(capture)


def test_a_failure_of_ours_does_not_reach_the_script(capsys):
    status, _ = run("os.rmdir('out')\n" + LOOP, "--html", str(Path(os.makedirs("out") or "out") / "r.html"))
    out, err = capsys.readouterr()
    assert status == 2 and "did 4" in out and "no folder" in err


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("run missing.py", "missing.py does not exist"),
        ("run train.py --step 9", "ended after 4 steps"),
        ("run train.py --step 0", "the first step is 1"),
        ("run train.py --lr 3", "arguments go after --"),
        ("run train.py --html train.py", "would overwrite"),
        ("run train.py --save nowhere/a.ampx", "no folder"),
        ("show train.py", "is not a saved capture"),
        ("show *.ampx", "There is no file *.ampx"),
        ("demo --dtype fp8", "'float16'"),
    ],
)
def test_mistakes(words, said, capsys):
    Path("train.py").write_text(SETUP + LOOP)
    try:
        status = cli.main(words.split())
    except SystemExit as leaving:
        status = leaving.code
    assert status == 2 and said in capsys.readouterr().err
    assert os.listdir() == ["train.py"]


def test_show_needs_no_torch():
    _, capture = run(LOOP)
    code = "import sys; sys.modules['torch'] = None; import runpy; runpy.run_module('ampexplore', run_name='__main__')"
    done = subprocess.run(
        [sys.executable, "-c", code, "show", "*.ampx", "--html", "shown.html"], capture_output=True, text=True
    )
    assert (done.returncode, Path("shown.html").exists()) == (0, True), done.stderr
    assert done.stdout.startswith(capture._captured.recording.title)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "forwards", "module"), [("trainer.py", 2, "transformer.h.0.mlp.c_fc"), ("lightning_fit.py", 1, "net.3")]
)
@pytest.mark.parametrize("step", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_unchanged_trainer_and_lightning_scripts(name, forwards, module, step, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # Both libraries set variables.
    assert cli.main(["run", str(SCRIPTS / name), "--step", str(step), "--save", "run.ampx"]) == 0
    table, recorded = ax.load("run.ampx").table(), torch.load("weights.pt")
    layer = rows(table, module=module, op="aten.addmm.default")
    assert [(row.phase, row.autocast, row.out_dtypes) for row in layer] == [
        ("forward", "bfloat16", ("bfloat16",))
    ] * forwards
    assert len(rows(table, module=module, op="aten.mm.default", phase="backward")) == 2 * forwards
    assert table.phase.iloc[-1] == "optimizer" and rows(table, phase="optimizer", op="aten.linalg_vector_norm.default")
    runpy.run_path(str(SCRIPTS / name), run_name="__main__")
    assert all_same_bits(torch.load("weights.pt"), recorded)


def test_a_scaler_that_the_script_defines_ends_its_steps():
    body = """\
    class Scaler(torch.amp.GradScaler):
        def update(self):  # A fixed scale.
            self._per_optimizer_states.clear()
    scaler = Scaler("cpu", init_scale=4.0)
    for step in range(1, 5):
        loss = forward(step)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    """
    status, capture = run(body, "--step=2")
    assert (status, batch_sizes(capture)) == (0, [2])


def test_a_scaler_that_is_called_around_forward_is_seen():
    body = """
        scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
        for step in range(1, 4):
            scaler.scale(forward(step)).backward()
            scaler.step(optimizer)
            scaler.update()
    """
    status, capture = run(body)
    assert status == 0 and [step.scale for step in capture._captured.recording.scaler_steps] == [8]
    assert list(capture.table().query("phase == 'forward'").call).count("mul") == 1


def test_an_incomplete_diagnosis_has_its_own_status(capfd):
    refuses = """\
model.half()
model.register_forward_hook(lambda module, args, y: y if "Half" in y.type() else 1 / 0)
model(torch.randn(2, 4).half()).float().square().mean().backward()
"""
    Path("train.py").write_text(SETUP + refuses)
    assert cli.main(["run", "train.py", "--diagnose", "--json", "--save", "run.ampx"]) == 2
    said = json.loads(capfd.readouterr().out)
    assert said["complete"] is False and all(finding["severity"] == "note" for finding in said["findings"])
    assert cli.main(["show", "run.ampx"]) == 2 and "Incomplete" in capfd.readouterr().out


def test_the_report_names_flags_and_leaves_the_scripts_own_code_alone():
    def head_of(report):
        state = re.search(r'id="state">(.*?)</script>', Path(report).read_text(encoding="utf-8"))[1]
        return json.loads(state)["_head"]

    _, capture = run("(forward(1).half() * 6e4 * 6e4).backward()  # diagnose() and repair()")
    assert cli.main(["show", "run.ampx", "--html", "shown.html"]) == 1
    own = json.dumps(head_of(capture.to_html("own.html")))
    assert "rules='cuda'" in own and "--rules" not in own
    for report in ("ampexplore-report.html", "shown.html"):
        head = head_of(report)
        assert "--rules cuda" in " ".join(head["notes"])
        assert not re.search(r"rules='|replay=True|diagnose\(\)|repair\(\)", json.dumps(head))
        assert "# diagnose() and repair()" in Path(report).read_text(
            encoding="utf-8"
        )  # In the verdict without scripts.

"""`ampexplore run` with --watch, --diagnose and --repair: from a fault in a script to a fix that works in it."""

import json
import math
import os
import re
import runpy
import shutil
import subprocess
import sys
import textwrap

import pytest
from helpers import TESTS
from jobs import torchrun

import ampexplore as ax
from ampexplore import cli
from ampexplore.monitor.step import Symptom

STACKS = TESTS / "scripts" / "stacks.py"
CULPRITS = [number for number, line in enumerate(STACKS.read_text().splitlines(), 1) if line.endswith("# culprit")]
LOOP = """
import torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(), torch.nn.Linear(8, 4))
optimizer = torch.optim.Adam(model.parameters())
"""
TOP_LEVEL = """
for step, size in enumerate(SIZES, 1):
    with torch.autocast("cpu", torch.float16):
        y = model(torch.randn(16, 8)) * size
        loss = (y * y).float().mean() / 100
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print("loss", loss.item())
"""
slow = pytest.mark.slow


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """Runs the command on `train.py` in this process. Gives its status, its JSON or text, and the script's losses."""
    monkeypatch.chdir(tmp_path)

    def command(source, *words):
        if source:
            (tmp_path / "train.py").write_text(source)
        status = cli.main(["run", *([] if "-m" in words else ["train.py"]), *map(str, words)])
        out, err = capfd.readouterr()
        return status, json.loads(out) if "--json" in words else " ".join((out + err).split()), losses_in(out + err)

    return command


def losses_in(text):
    return [float(loss) for loss in re.findall(r"loss (nan|-?inf|-?\d[\d.e+-]*)\n", text)]


def loop(*sizes):
    return LOOP + TOP_LEVEL.replace("SIZES", repr(sizes))


def was_compared_with_float32(saved):
    """Whether the step of this file ran again in both precisions, which it does only if it repeats."""
    diagnosis = ax.load(saved)._captured.recording.diagnosis
    return bool(diagnosis.float32 and diagnosis.mixed.deviations and not diagnosis.incomplete)


def apply(patch):
    subprocess.run(["git", "apply", "-"], input=patch, text=True, check=True)


@pytest.mark.parametrize("how", [("--watch",), ("--step", 3)], ids=str)
@pytest.mark.parametrize(
    "words",
    [
        ("--", "loop"),
        pytest.param(("--rules", "cuda", "--", "trainer"), marks=slow),
        pytest.param(("--rules", "cuda", "--", "lightning"), marks=slow),
        ("--inference", "--", "generate"),
    ],
    ids=lambda words: words[-1],
)
def test_a_planted_fault_ends_in_a_working_fix(run, how, words):
    status, said, losses = run(STACKS.read_text(), "--repair", "--json", *how, *words)
    first = said["findings"][0]
    assert (status, said["step"], first["check"]) == (1, 3, "overflow") and first["line"] in CULPRITS
    assert first["confirmed"] and said["repair"]["ok"] and not all(map(math.isfinite, losses))
    apply(said["repair"]["patch"] or first["patch"])
    status, said, after = run(None, "--watch", "--json", *words)
    assert (status, len(after)) == (0, len(losses)) and all(map(math.isfinite, after))
    assert said["complete"] and said["step"] is None


@slow
@pytest.mark.parametrize("how", [("--watch",), ("--step", 3)], ids=str)
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_the_rank_at_fault_gets_the_fix_and_none_hangs(tmp_path, monkeypatch, kind, how):
    monkeypatch.chdir(tmp_path)
    shutil.copy(STACKS, "train.py")
    output = torchrun(tmp_path, "-m", "ampexplore", "run", "train.py", "--repair", *how, "--", kind)
    loaded = ax.load("ampexplore.rank1.ampx")
    assert len(losses_in(output)) == 10 and loaded.findings[0].line == CULPRITS[0] and loaded.findings[0].confirmed
    apply(loaded.repair().patch)
    after = losses_in(torchrun(tmp_path, "train.py", kind))
    assert len(after) == 10 and all(map(math.isfinite, after))


@slow
def test_the_repair_of_flan_t5_lets_its_trainer_script_train(run, pretrained):
    source, name = (TESTS / "scripts" / "flan_t5_trainer.py").read_text(), pretrained("google/flan-t5-small")
    repair = run(source, "--rules", "cuda", "--repair", "--stop", "--json", "--", name)[1]["repair"]
    assert repair["ok"] and repair["patch"] is None
    status, text, _ = run(
        source.replace("pairs = [", f"{repair['code']}\npairs = [", 1), "--rules", "cuda", "--watch", "--", name
    )
    assert status == 0 and "No fault in 2 steps" in text


@pytest.mark.parametrize("how", [("--watch",), ("--step", 2)], ids=str)
def test_a_line_of_the_loop_itself_is_patched(run, how):
    status, said, _ = run(loop(1, 400, 1), "--repair", "--json", *how)
    assert (status, said["findings"][0]["line"]) == (1, 10) and "loop itself" in said["repair"]["code"]
    assert "y.float()" in said["findings"][0]["patch"]
    apply(said["repair"]["patch"])
    assert all(map(math.isfinite, run(None, "--stop", "--step", 3)[2]))


HABITS = """
import torch
import torch.nn.functional as F
torch.manual_seed(0)
model = torch.nn.Linear(16, 8).cuda()
optimizer, scaler = torch.optim.SGD(model.parameters(), 1e-6), torch.amp.GradScaler(init_scale=4.0)
for _ in range(2):
    x, labels = torch.randn(32, 16).cuda(), torch.randint(5, (32,)).cuda()
    with torch.autocast("cuda"):
        BODY
    scaler.scale(loss).backward()
    BEFORE_STEP
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    print("loss", loss.item())
"""


def with_habits(body, before_step="pass"):
    return HABITS.replace("BODY", "\n        ".join(body)).replace("BEFORE_STEP", before_step)


CLASSIFIES = "loss = F.cross_entropy(model(x), labels)"
FAULTS_IN_THE_LOOP = {
    "a product": (["e = model(x * 200)", "gram = e @ e.t()  # culprit", "loss = gram.float().mean() / 1e5"],),
    "a keyword after a number": (
        ["h = model(x * 600)", "s = (h * h).sum(-1, keepdim=True)  # culprit", "loss = s.mean() / 1e6"],
    ),
    "after a semicolon": (["a = x * 600; h = model(a)", "loss = (h * h).float().mean() / 1e6  # culprit"],),
    "the model within the statement": (["loss = (model(x * 600) * model(x * 500)).float().mean() / 1e6  # culprit"],),
    "an assignment to items": (["out = torch.zeros(5, 8).cuda()", "out[labels] = model(x)  # culprit", CLASSIFIES],),
    "a method that writes": (
        ["out = torch.zeros(5, 8).cuda()", "out.index_add_(0, labels, model(x))  # culprit", CLASSIFIES],
    ),
    "a fused form": (["z = model(x * 30)", "p = torch.sigmoid(z)", "loss = -torch.log(p).mean()  # culprit"],),
    "a banned loss": (["p = model(x).softmax(1)", "loss = F.binary_cross_entropy(p, p.detach().round())  # culprit"],),
    "clipping": ([CLASSIFIES], "torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)  # culprit"),
}


@pytest.mark.parametrize("fault", FAULTS_IN_THE_LOOP)
def test_any_statement_of_the_loop_gets_a_patch_that_works(run, fault):
    source = with_habits(*FAULTS_IN_THE_LOOP[fault])
    (culprit,) = (number for number, line in enumerate(source.splitlines(), 1) if line.endswith("# culprit"))
    status, said, _ = run(source, "--diagnose", "--json", "--rules", "cuda")
    assert (status, said["findings"][0]["line"]) == (1, culprit) and said["findings"][0]["confirmed"]
    apply(said["findings"][0]["patch"])
    status, _, losses = run(None, "--diagnose", "--rules", "cuda", "--save", "fixed.ampx")
    assert (status, len(losses)) == (0, 2) and all(map(math.isfinite, losses))
    assert was_compared_with_float32("fixed.ampx")


def test_a_mask_that_float16_turns_into_minus_infinity_is_no_fault(run):
    masks = ["logits = model(x)", "logits[:, 5:] += -1e9", "loss = F.cross_entropy(logits, labels)"]
    status, _, losses = run(with_habits(masks), "--diagnose", "--rules", "cuda", "--save", "masked.ampx")
    assert status == 0 and all(map(math.isfinite, losses)) and was_compared_with_float32("masked.ampx")


def test_a_step_that_cannot_run_again_says_why_beside_its_findings(run):
    closure = """
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)
    def closure():
        with torch.autocast("cpu", torch.float16):
            loss = (model(torch.ones(16, 8).cumsum(0)) * 300).exp().sum()
        loss.backward()
        return loss
    optimizer.step(closure)
    """
    status, text, _ = run(LOOP + textwrap.dedent(closure), "--diagnose")
    assert status == 1 and "Not checked:" in text and "LBFGS evaluates the model within its own step" in text


def test_source_lines_are_printed_under_an_ascii_locale(tmp_path):
    (tmp_path / "train.py").write_text(loop(400).replace("/ 100", "/ 100  # Größe"), encoding="utf-8")
    locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "ampexplore", "run", "train.py"]
    done = subprocess.run(command, cwd=tmp_path, env=locale, capture_output=True, text=True)
    assert done.returncode == 1 and "# Gr\\xf6\\xdfe" in done.stdout


@pytest.mark.parametrize("words", [("--diagnose", "--step", 2), ("--watch", "--spike", 5)], ids=str)
def test_the_script_gives_what_it_gives_without_us(run, capfd, words):
    status, text, losses = run(loop(*[1] * 54, 9, 1, 1), *words)
    runpy.run_path("train.py")
    assert losses == losses_in(capfd.readouterr().out) and len(losses) == 57
    assert status == 0 and "Checked:" in text and "Not checked:" in text and "does not repeat" not in text


def test_a_spike_is_reported_with_the_steps_before(run, watched):
    _, said, losses = run(loop(*[1] * 54, 9, 1), "--watch", "--spike", "10x", "--json", "--save", "spike.ampx")
    trend = ax.load("spike.ampx")._captured.recording.trend
    assert (said["step"], watched.monitor.fault.symptom) == (55, Symptom.SPIKE)
    assert [loss for _, loss in trend.losses] == losses[:55]
    assert {sample.step for sample in trend.headroom} == {4, 8, 16, 32, 50}


@pytest.mark.parametrize("compiled", ["model", "loss_of"])
def test_compiled_code_stays_compiled_while_it_is_watched(run, compiled):
    source = f"""
        graphs = []
        def loss_of(x, size):
            y = model(x) * size
            return (y * y).float().mean()
        {compiled} = torch.compile({compiled}, backend=lambda graph, _: graphs.append(graph) or graph.forward)
        for size in torch.tensor([1.0, 1, 1, 1, 400]):
            print("loss", len(graphs))
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(torch.randn(16, 8), size)
            loss.backward()
            optimizer.step()
    """
    _, said, counts = run(LOOP + textwrap.dedent(source), "--watch", "--json")
    assert counts == [0, 1, 1, 1, 1] and (said["step"], said["findings"][0]["line"]) == (5, 10)


def test_a_closure_is_a_part_of_the_step(run):
    source = """
        for size in (1, 400):
            def closure():
                with torch.autocast("cpu", torch.float16):
                    loss = (model(torch.randn(16, 8)) * size).square().float().mean() / 100
                loss.backward()
                return loss
            optimizer.step(closure)
    """
    for how in (("--watch",), ("--diagnose", "--step", 2)):
        first = run(LOOP + textwrap.dedent(source), "--json", *how)[1]["findings"][0]
        assert first["line"] == 10 and first["confirmed"]


def test_a_step_that_does_not_repeat_gives_no_verdict(run):
    source = LOOP + "sizes = iter([1, 400] + [1] * 50)\nmodel.register_forward_hook(lambda *a: a[2] * next(sizes))\n"
    source += TOP_LEVEL.replace("SIZES", "(1, 1)")
    status, text, _ = run(source, "--watch")
    assert status == 1 and "At step 2, the loss is inf or NaN. Run again, the step stays finite" in text
    said = run(source, "--repair", "--step", 2, "--json")[1]
    assert said["repair"] is None and not said["findings"][0]["confirmed"] and "does not repeat" in str(said["notes"])


def test_evaluation_counts_only_if_no_training_follows(run):
    serving = LOOP + "with torch.no_grad():\n    model(torch.randn(4, 8))\n"
    assert "did not train" in run(serving, "--diagnose")[1]
    assert "did not train" not in (text := run(serving + TOP_LEVEL.replace("SIZES", "[1]"))[1]) and "train" in text
    assert run(serving, "--watch")[0] == 2


def test_as_python_would_run_it(run, tmp_path):
    body = textwrap.indent(TOP_LEVEL.replace("SIZES", "[1, 400]"), "    ")
    on_a_thread = f"{LOOP}import threading\ndef train():{body}threading.Thread(target=train).start()\n"
    assert run(on_a_thread, "--step", 2, "--json")[1]["findings"][0]["check"] == "overflow"
    assert run(loop(1), "-m", "train")[0] == 0
    redirected = LOOP + "import sys\nsys.stdout = open('log', 'w')\n" + TOP_LEVEL.replace("SIZES", "[1]")
    assert "eager:" in run(redirected)[1]
    saving = (
        "import atexit, pickle\nclass Own: pass\natexit.register(lambda: open('a', 'wb').write(pickle.dumps(Own())))"
    )
    (tmp_path / "train.py").write_text(loop(1) + saving)
    subprocess.run([sys.executable, "-m", "ampexplore", "run", "train.py"], check=True, capture_output=True)
    assert b"Own" in (tmp_path / "a").read_bytes()


@pytest.mark.parametrize(
    ("words", "cause"),
    [(("--watch", "--step", 2), "leave out --step"), (("--spike", 3), "needs --watch"), (("-m", "a", "b.py"), "or -m")],
)
def test_options_that_contradict_each_other(run, words, cause):
    status, text, _ = run(loop(1), *words)
    assert status == 2 and cause in text

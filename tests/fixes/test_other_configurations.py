"""A patch that was made on one path gives the unedited code's float32 result on another."""

import runpy
import subprocess
import textwrap

import pytest
import torch
from outcomes import patch_of
from torch import nn

import ampexplore as ax

HEAD = """\
import torch
import torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
fc, x, pad = nn.Linear(8, 8), torch.randn(8, 8), torch.arange(8) > 4
"""
# Each is captured with `other` false.
PROGRAMS = {
    "a sentinel that is tested": """
        def fn(x, other):
            h = fc(x).masked_fill(pad, -1e9)
            return (h > -1e8).sum(-1).float() if other else h.softmax(-1)
    """,
    "a mask that is scaled": """
        def fn(x, other):
            h = fc(x).masked_fill(pad | other, -1e9)
            return (h / 0.5).softmax(-1)
    """,
    "a fill that varies": """
        def fn(x, other):
            fill = 0.0 if other else -1e9
            return fc(x).masked_fill(pad, fill).softmax(-1)
    """,
    "a scale that may be a tensor": """
        def fn(x, other):
            u = fc(x * 300)
            z = torch.arange(1, 9) * 1e3 if other else 4096.0
            return (u @ u.T) / z
    """,
    "an operand that may be None": """
        bank = x * 200
        def fn(x, other):
            given = None if other else x * 200
            return torch.mm(given if given is not None else bank, bank.T).float()
    """,
    "an operand that may be half": """
        def fn(x, other):
            y = bank = x * 200
            if other:
                y = fc(y)
            return (y @ bank.T).float()
    """,
    "an operand that may be complex": """
        def fn(x, other):
            h = fc(x * 400)
            if other:
                h = torch.fft.fft(h.float())
            return (h * h.conj()).real.mean(-1)
    """,
    "a sum of many terms": """
        def fn(x, other):
            total = fc(x).new_zeros(1, 8)
            terms = x.abs().repeat(2000 if other else 1, 1)
            total.index_put_((torch.zeros(len(terms), dtype=int),), terms, accumulate=True)
            return total
    """,
    "a loss with options": """
        def fn(x, other):
            criterion = nn.BCELoss(weight=x.abs() if other else None, reduction="none" if other else "mean")
            return criterion(torch.sigmoid(fc(x)), (x > 0).float())
    """,
    "a loss of another class": """
        def fn(x, other):
            criterion = nn.MSELoss() if other else nn.BCELoss()
            return criterion(torch.sigmoid(fc(x)), (x > 0).float())
    """,
}


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "model.py"


def loaded(file, source):
    file.write_text(HEAD + textwrap.dedent(source))
    return runpy.run_path(str(file))


def patched(file, finding):
    subprocess.run(["git", "apply"], input=finding.patch.encode(), check=True)
    return runpy.run_path(str(file))


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_patch_keeps_the_other_path(name, file):
    before, rules = loaded(file, PROGRAMS[name]), "cuda" if "loss" in name else "cpu"
    run = ax.capture(before["fn"], (before["x"], False), dtype="fp16", mode="no_grad", rules=rules)
    after = patched(file, run.diagnose()[0])
    wanted = before["fn"](before["x"], True)
    with torch.autocast("cpu", torch.float16):
        got = after["fn"](after["x"], True)
    assert got.shape == wanted.shape and (got - wanted).norm() < 5e-3 * wanted.norm()


def test_minus_infinity_that_no_mask_made_is_not_finite(file):
    """The softmax underflows in float32 too, so only the fused form is a cure."""
    before = loaded(file, "def fn(x):\n    return x.softmax(-1).log()\n")
    x = torch.tensor([[0.0, -30.0, -200.0]])
    finding = ax.capture(before["fn"], (x.half(),), dtype="fp16", mode="no_grad").diagnose()[0]
    torch.testing.assert_close(patched(file, finding)["fn"](x), x)


def test_a_margin_does_not_count_minus_infinity_as_holding(file):
    """In float32, sigmoid(10) is below 1, and sigmoid(20) is not."""
    before = loaded(file, "def fn(x, top):\n    return torch.log(top - x.sigmoid())\n")
    run = ax.capture(before["fn"], (torch.tensor([10.0, 1.0, -1.0]).half(), 1.0), dtype="fp16", mode="no_grad")
    margin = patch_of(run).margin
    assert (margin.varied, margin.factor, margin.fails_at, margin.float32_fails) == (["inputs"], 1, 2, True)


@pytest.mark.parametrize(
    "masked",
    [
        lambda x: x.masked_fill(x > 0, -torch.inf).log_softmax(-1),
        lambda x: x.masked_fill(x > 0, -torch.inf).softmax(-1).log(),
        lambda x: x + (x < 0).float().log(),
        lambda x: x + torch.tensor([0.0, -torch.inf, 0.0]),
    ],
)
def test_a_mask_in_an_output_is_no_fault(masked):
    run = ax.capture(masked, (torch.tensor([-1.0, 2.0, -3.0]).half(),), dtype="fp16", mode="no_grad")
    assert run.repair().ok


def test_no_second_unscale_is_added(file):
    source = """
        fc = nn.Linear(8, 1)
        optimizer, scaler = torch.optim.SGD(fc.parameters(), 0.1), torch.amp.GradScaler("cpu", init_scale=256.0)
        def fn(x, logs):
            with torch.autocast("cpu", torch.float16):
                loss = fc(x).float().square().mean()
            scaler.scale(loss).backward()
            if logs:
                scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(fc.parameters(), 1.0, foreach=True)
            scaler.step(optimizer)
            scaler.update()
    """
    names = loaded(file, source)
    finding = ax.capture(names["fn"], (names["x"], False), dtype="fp16", autocast=False).diagnose()[0]
    assert (finding.check, finding.patch) == ("clip-before-unscale", None)
    gradients = torch.autograd.grad(256 * names["fc"](names["x"]).square().mean(), list(names["fc"].parameters()))
    factor = float(finding.message.split("shrink to ")[1].split()[0])
    assert factor == pytest.approx(1 / nn.utils.get_total_norm(gradients).item(), rel=0.02)


def test_pasted_code_holds_for_another_count_of_a_loop(file):
    source = """
        def fn(x, rounds):
            for _ in range(rounds):
                x = x @ torch.eye(8)
            return (x @ x.T).float()
    """
    names = loaded(file, source)
    x, wanted = names["x"] * 200, names["fn"](names["x"] * 200, 5)
    exec(ax.capture(names["fn"], (x, 2), dtype="fp16", mode="no_grad").repair().code, names)
    with torch.autocast("cpu", torch.float16):
        assert (names["fn"](x, 5) - wanted).norm() < 5e-3 * wanted.norm()

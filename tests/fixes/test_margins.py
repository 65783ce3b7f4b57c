"""A patch holds beyond its batch, says how far, and has nothing that it does not need."""

import json
import runpy
import subprocess
import textwrap

import pytest
import torch
from outcomes import patch_of

import ampexplore as ax
from ampexplore import cli
from ampexplore.fixes.hunks import hunks_of


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def captured(source, tmp_path, dtype="fp16", **settings):
    file = tmp_path / "model.py"
    file.write_text("import torch\n" + textwrap.dedent(source))
    names = runpy.run_path(str(file))
    return ax.capture(names["fn"], (names["x"],), dtype=dtype, mode="no_grad", **settings)


def diagnosed(source, tmp_path, **settings):
    return captured(source, tmp_path, **settings).diagnose()


def added(patch):
    return [line[1:].strip() for line in patch.splitlines()[2:] if line.startswith("+")]


@pytest.mark.parametrize(("size", "scaled"), [(70, True), (300, False)])
def test_the_edit_with_more_room_is_chosen(size, scaled, tmp_path):
    """The scores are size**2 / 4 once they are scaled. At twice the size, only 70 stays within 65,504."""
    source = f"""
        x = torch.full((2, 16), {size}.0) * torch.linspace(0.99, 1, 16)
        def fn(x):
            scores = (x @ x.T) / 64
            return scores.float().log()
    """
    patch = patch_of(captured(source, tmp_path))
    assert ("(x / 64) @ x.T" in patch.diff) == scaled
    assert (patch.margin.varied, patch.margin.factor, patch.margin.fails_at) == (["inputs"], 4, None)


def test_a_small_margin_is_stated_and_does_not_withhold_the_patch(tmp_path):
    source = """
        x = torch.tensor([50.0, 49.0, 3.0]).half()
        def fn(x):
            return x.exp().mean().log()
    """
    finding = diagnosed(source, tmp_path)[0]  # Float32 ends at exp(88).
    assert finding.patch and "On inputs 2 times as large the code fails, in float32 too." in finding.confirmed


def test_a_model_of_tokens_is_tried_on_other_embeddings(tmp_path):
    source = """
        embed, x = torch.nn.Embedding(9, 8).half(), torch.arange(9)
        embed.weight.data *= 400
        x = x, torch.tensor(9.0)
        def fn(x):
            h = embed(x[0])
            return (h * h).mean(-1).sqrt() / x[1]
    """
    margin = patch_of(captured(source, tmp_path)).margin
    assert (margin.varied, margin.factor) == (["embeddings"], 4)


def test_a_hunk_that_is_not_needed_is_left_out(tmp_path):
    source = """
        x = torch.full((40, 3), 2000.0).half() * torch.tensor([1, 0.9, 0.8]).half()
        def fn(x):
            total = torch.zeros(3, dtype=x.dtype)
            for row in x:
                total += row
            return total.log()
    """
    assert added(diagnosed(source, tmp_path)[0].patch) == ["total = torch.zeros(3, dtype=torch.float32)"]


def test_a_cast_that_is_taken_out_leaves_a_copy_for_a_branch_that_writes(tmp_path):
    source = """
        x = torch.tensor([1e5, 3.0, 2.0])
        def fn(x, halves=False):
            h = x.half()
            if halves:
                h /= 2
            return h.log()
    """
    subprocess.run(["git", "apply"], input=diagnosed(source, tmp_path)[0].patch.encode(), check=True)
    names = runpy.run_path("model.py")
    assert names["fn"](names["x"], halves=True).isfinite().all() and names["x"].tolist() == [1e5, 3.0, 2.0]


def test_a_new_block_is_never_taken_apart():
    old, new = "a\nb\nc\nd\n", "with off:\n    a\nb\n    c\nd.float()\n"
    assert [hunk.old for hunk in hunks_of(old, new) if hunk.is_optional] == ["d\n"]


LOOP = """\
import torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
optimizer, w = torch.optim.Adam(model.parameters(), lr=0.03), torch.randn(16, 1)
scaler = torch.amp.GradScaler("cpu", init_scale=128.0)
for step in range(60):
    x = torch.randn(64, 16)
    y = (x @ w > 0).float()
    with torch.autocast("cpu", torch.float16):
        p = torch.sigmoid(model(x))
        loss = -(y * torch.log(p) + (1 - y) * torch.log(1 - p)).mean() + {more}
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
torch.save([model.state_dict(), optimizer.state_dict()["state"]], "end.pt")
"""


@pytest.mark.parametrize("more", [pytest.param("0", marks=pytest.mark.slow), "p.mean() / 9"])
def test_under_watch_a_patch_is_trained_on_and_the_script_is_left_alone(more, tmp_path, capfd):
    (tmp_path / "train.py").write_text(LOOP.format(more=more))
    runpy.run_path("train.py")
    plain = torch.load("end.pt")
    cli.main(["run", "train.py", "--watch", "--json"])
    finding = json.loads(capfd.readouterr().out.splitlines()[-1])["findings"][0]
    torch.testing.assert_close(torch.load("end.pt"), plain, rtol=0, atol=0)
    assert "logsigmoid" in finding["patch"] and "24 more steps on this batch, the code stays" in finding["confirmed"]
    subprocess.run(["git", "apply"], input=finding["patch"].encode(), check=True)
    assert runpy.run_path("train.py")["loss"].isfinite()

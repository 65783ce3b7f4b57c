"""`inputs=` and `margin=`: a repair that holds beyond the captured batch."""

import math
import runpy
import subprocess

import pytest
import torch
from helpers import line_of
from outcomes import repaired
from torch import nn

import ampexplore as ax


def amplifier():
    """On ones, the first layer reaches 800."""
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.LayerNorm(8))
    model[0].weight.data = torch.diag(torch.arange(1.0, 9.0)) * 100
    return model, torch.ones(2, 8)


def capture(fn, *args, **options):
    return ax.capture(fn, *args, **{"dtype": "fp16", "rules": "cuda", "mode": "no_grad"} | options)


def in_half(fn, *args):
    with torch.autocast("cpu", torch.float16):
        return fn(*args)


def test_accuracy_has_the_worst_figures_of_all_batches():
    model, x = amplifier()
    run = capture(model, x)
    table = run.accuracy(inputs=iter([x * 50, (x * 10,)]))
    assert table.headroom_ratio.min() == pytest.approx(65504 / 40000) and table.max_abs.max() == 40000
    assert run.accuracy().max_abs.max() == 800
    table = run.accuracy(inputs=[x, {"input": x * 100}])
    assert table.attrs["rel_error"] == math.inf and "inputs[1]" in table.attrs["notes"][0]


@pytest.mark.parametrize("mode", ["no_grad", "train"])
def test_a_repair_holds_for_further_batches(mode):
    model, x = amplifier()
    run, large = capture(model, x, mode=mode), torch.ones(3, 8) * 100
    assert not run.repair(inputs=[x * 50]).sites
    fix, result = repaired(run, inputs=[x * 2, large])
    assert [site.module for site in fix.sites] == ["0"]
    assert (result.batches, result.before.batch) == (3, 2)
    exec(fix.code, {"model": model})
    torch.testing.assert_close(in_half(model, large), model(large))


def test_a_margin_covers_results_and_the_operands_that_autocast_converts():
    model, x = amplifier()
    model.insert(1, nn.Linear(8, 8))
    model[1].weight.data *= 1e-2
    run = capture(model, x * 50)
    assert not run.repair(margin=1.6).sites
    fix, result = repaired(run, margin=4)
    assert [site.module for site in fix.sites] == ["0", "1"] and fix.ok
    assert result.before.tight == fix.sites[0]
    with fix.apply():
        torch.testing.assert_close(in_half(model, x * 200), model(x * 200))


@pytest.mark.parametrize("kind", ["filled", "added", "given"])
def test_a_mask_needs_no_margin(kind):
    def attend(x, hidden, given):
        scores = x @ x.T
        least = torch.finfo(scores.dtype).min
        if kind == "filled":
            return scores.masked_fill(hidden, least).softmax(-1)
        return (scores + (hidden.to(scores.dtype) * least / 2 if kind == "added" else given.to(scores))).softmax(-1)

    hidden = torch.ones(4, 4).triu(1).bool()
    run = capture(attend, (torch.randn(4, 4), hidden, hidden * -1e4))
    _, result = repaired(run, margin=16)
    assert result.ending == "healthy"
    assert run.repair(margin=1e5).sites[0].call == "matmul"


def test_a_total_that_is_written_in_place_gets_its_margin_or_is_named():
    def total(rows, result=None):
        result = rows.new_zeros(2) if result is None else result
        for row in rows:
            result += row
        return result

    rows = torch.full((40, 2), 1024.0).half()
    assert [site.call for site in capture(total, rows).repair(margin=2).sites] == ["new_zeros"]
    fix, result = repaired(capture(total, (rows, rows.new_zeros(2))), margin=2)
    assert not fix.ok and result.best.tight.line == line_of(total, "result += row")


def test_batches_come_as_a_data_loader_gives_them():
    model, x = amplifier()
    as_dict = capture(lambda batch, factor: model(batch["x"] * factor), ({"x": x},), {"factor": 100})
    assert as_dict.accuracy(inputs=[{"x": x / 2}]).max_abs.max() == 80000
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x * 100, x), batch_size=1)
    assert len(capture(lambda x, y: model(x) - y, (x, x)).repair(inputs=loader).sites) == 1
    assert len(capture(lambda batch: model(batch[0]), ([x, x],)).repair(inputs=loader).sites) == 1


def test_bad_batches_and_margins_are_named():
    model, x = amplifier()
    run = capture(model, x)
    for inputs, cause in ((x, r"pass \[batch\]"), ([x, 3], r"inputs\[1\] must be"), ([(x, x)], r"\[0\] does not fit")):
        with pytest.raises(TypeError, match=cause):
            run.repair(inputs=inputs)
    assert "the float32 run on inputs[0] raises RuntimeError" in run.repair(inputs=[x[:, :3]]).notes[0]
    for margin in (0.5, math.nan, "2"):
        with pytest.raises(ValueError, match="margin="):
            run.repair(margin=margin)


def test_the_patch_holds_for_the_margin_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (file := tmp_path / "model.py").write_text(
        "def fn(x):\n    a = x * 100\n    b = x * 50\n    return a.float() + b.float()\n"
    )
    x = torch.full((2,), 800.0).half()
    fix = capture(runpy.run_path(str(file))["fn"], x).repair(margin=2)
    assert fix.patch in repr(fix) + "\n"
    subprocess.run(["git", "apply", "-"], input=fix.patch, text=True, check=True)
    assert runpy.run_path(str(file))["fn"](x * 2).tolist() == [240000, 240000]

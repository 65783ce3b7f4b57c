"""Real jobs of two gloo processes on loopback."""

import json

import pytest
from helpers import TESTS, rows
from jobs import torchrun

import ampexplore as ax
from ampexplore import cli
from ampexplore.view.ranks import ranks_named

SCRIPTS = TESTS / "scripts"
TWO_RANKS = SCRIPTS / "two_ranks.py"
CULPRIT = next(n for n, line in enumerate(TWO_RANKS.read_text().splitlines(), 1) if "# culprit" in line)


@pytest.fixture(scope="module", params=[pytest.param("ddp", marks=pytest.mark.slow), "fsdp"])
def job(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    output = torchrun(folder, "-m", "ampexplore", "run", TWO_RANKS, "--step", 2, "--", request.param)
    assert "rank 0 is done" in output and "rank 1 is done" in output
    return request.param, [str(folder / f"ampexplore.rank{rank}.ampx") for rank in (0, 1)]


def shown(capsys, *words):
    status = cli.main(["show", *map(str, words)])
    return status, " ".join("".join(capsys.readouterr()).split())


def test_the_merged_report_names_the_rank_and_the_op(job, capsys, tmp_path):
    kind, files = job
    status, text = shown(capsys, *files, "--html", tmp_path / "merged.html")
    origin = f"arose on rank 1, in mul (aten.mul.Tensor, forward) at two_ranks.py:{CULPRIT}"
    collective = {"ddp": "allreduce", "fsdp": "reduce_scatter"}[kind]
    assert status == 1 and origin in text
    assert f"Rank 0 only received inf or NaN, through {collective} (float32)" in text
    assert origin in " ".join((tmp_path / "merged.html").read_text().split())
    result = json.loads(shown(capsys, *reversed(files), "--json")[1])
    assert (result["origin"]["rank"], result["origin"]["op"]) == (1, "aten.mul.Tensor")
    assert [(f["ranks"], f["line"]) for f in result["findings"] if f["severity"] != "note"] == [([1], CULPRIT)]


def test_a_rank_that_only_received_is_not_blamed_without_the_other(job, capsys):
    status, text = shown(capsys, job[1][0])
    assert status == 1 and "arose on rank" not in text and "There is no file for rank 1" in text
    assert [f.check for f in ax.load(job[1][0]).findings if f.severity != "note"] == ["nonfinite-from-other-rank"]


def test_files_that_do_not_belong_together(job, capsys, tmp_path):
    first = job[1][0]
    assert shown(capsys, first, first) == (
        2,
        "ampexplore: 2 of these files are from rank 0. Give one file, or one for each rank of a job.",
    )
    with ax.record() as alone:
        pass
    assert "different jobs, with 1 and 2 ranks" in shown(capsys, first, alone.save(tmp_path / "alone.ampx"))[1]


def test_casts_collectives_and_shards(job):
    kind, files = job
    table = ax.load(files[0]).table()
    collectives = {(row.op, row.phase, row.in_dtypes[0]) for row in table.itertuples() if "c10d." in row.op}
    updated = {shape for row in rows(table, op="aten.addcdiv_.default") for shape in row.out_shapes}
    if kind == "ddp":
        assert ("c10d.allreduce_.default", "backward", "float32") in collectives
        assert "fsdp" not in set(table.reason) and updated == {(6, 8), (6,), (4, 6), (4,)}
    else:
        assert ("c10d._allgather_base_.default", "forward", "float16") in collectives
        assert ("c10d._reduce_scatter_base_.default", "backward", "float32") in collectives
        casts = {(row.phase, row.out_dtypes[0]) for row in rows(table, reason="fsdp")}
        assert casts >= {("forward", "float16"), ("backward", "float32")} and "autocast" not in set(table.reason)
        assert updated == {(3, 8), (3,), (2, 6), (2,)}
    assert not any(table.query("phase == 'forward'").nonfinite.dropna())


@pytest.mark.slow
def test_nothing_that_one_rank_asks_for_can_hang_the_job(tmp_path):
    torchrun(tmp_path, SCRIPTS / "one_rank_alone.py")


def test_ranks_are_listed_in_spans():
    assert [ranks_named(ranks) for ranks in ([1], [7, 0, 2, 3, 4])] == ["rank 1", "ranks 0, 2-4, 7"]

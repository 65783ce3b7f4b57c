"""A file that release 414131f saved with a repair, a plan and sketches opens whole.

Run as a script with that release first on PYTHONPATH, this writes the file, and what the release read from it.
"""

import base64
import gzip
import json
import linecache
import re
import sys
from pathlib import Path

import pytest

import ampexplore as ax

FILE = Path(__file__).parents[1] / "files" / "release-414131f.ampx"
READ_BY_THE_RELEASE = FILE.with_suffix(".json")
SAMPLE = """\
import torch
from torch import nn

import ampexplore as ax


class Offset(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        h = self.first(x) + 64
        return self.second(h - 64)


def capture(factor):
    torch.manual_seed(0)
    model = Offset()
    model.second.weight.data *= factor
    return ax.capture(model, torch.randn(8, 32), dtype="bfloat16", mode="no_grad")
"""


def capture_sample(factor=1):
    """Capture the sample, with its last weight multiplied by `factor`, under a file name that holds no local path."""
    linecache.cache["offset.py"] = (len(SAMPLE), None, SAMPLE.splitlines(keepends=True), "offset.py")
    names = {"__name__": "offset"}
    exec(compile(SAMPLE, "offset.py", "exec"), names)
    return names["capture"](factor)


def fields(thing, names):
    return {name: getattr(thing, name) for name in names.split()}


def cells(table, names):
    return json.loads(table[names.split()].to_json(orient="values"))


def contents(run):
    repair = run.repair()
    plan = run._captured.recording.plan  # A loaded capture gives its plan only to the explorer.
    found = {
        "nodes": cells(run.table(), "id op call module file line out_dtypes out_shapes reason max_abs"),
        "findings": [fields(finding, "check severity file line patch") for finding in run.findings],
        "accuracy": cells(run.accuracy(), "line call share rel_error"),
        "repair": fields(repair, "ok minimal runs rel_error grad_error code"),
        "repair's sites": [fields(site, "module call file line") for site in repair.sites],
        "plan": fields(plan, "ok runs formats tolerance rel_error grad_error notes"),
        "plan's layers": [fields(layer, "module flops") for layer in plan.layers],
    }
    return json.loads(json.dumps(found))


def body_of(path):
    return json.loads(gzip.decompress(path.read_bytes()).splitlines()[1])


def leaves(data, path=""):
    """Each plain value of JSON data, with the way to it."""
    if isinstance(data, dict | list):
        for key, part in data.items() if isinstance(data, dict) else enumerate(data):
            yield from leaves(part, f"{path}/{key}")
    else:
        yield path, data


def test_it_gives_what_the_release_read_from_it():
    assert contents(ax.load(FILE)) == json.loads(READ_BY_THE_RELEASE.read_text())


def test_saving_it_again_loses_no_field(tmp_path):
    """Loading ignores the fields that it does not know, so a renamed one would be dropped without an error."""
    body = body_of(FILE)
    assert all(body["recording"][part] for part in ("repair", "plan", "sketches"))
    del body["recording"]["diagnosis"]  # Format 2 holds its figures in another shape. See the next test.
    again = ax.load(FILE).save(tmp_path / "again.ampx")
    assert sorted(set(leaves(body)) - set(leaves(body_of(again)))) == []


def test_the_errors_of_its_diagnosis_are_kept():
    saved, loaded = body_of(FILE)["recording"]["diagnosis"], ax.load(FILE)._captured.recording.diagnosis
    assert [result.error for result in loaded.mixed.deviations] == [saved["mixed"]["output_error"]]
    assert [result.error for result in loaded.culprit.after.deviations] == [saved["culprit"]["after"]["output_error"]]


@pytest.mark.parametrize(("factor", "verdicts"), [(1, {"identical", "rounding"}), (3, {"differs"})])
def test_its_sketches_compare_with_those_of_today(factor, verdicts, tmp_path):
    today = capture_sample(factor).save(tmp_path / "today.ampx", sketches=True)
    found = ax.compare(ax.load(FILE), ax.load(today))
    assert found.verdict in verdicts
    if factor != 1:
        assert (found.cause, found.places[0].module) == ("weights", "second")


def test_its_report_has_a_tab_for_each_result(tmp_path):
    page = ax.load(FILE).to_html(tmp_path / "report.html").read_text(encoding="utf-8")
    state = json.loads(re.search(r'id="state">(.*?)</script>', page)[1])
    packed = "".join(gzip.decompress(base64.b64decode(pack)).decode() for pack in state["_packs"].values())
    assert [tab for tab in ("Accuracy", "Plan", "Repair") if f'"{tab}":' not in json.dumps(state) + packed] == []


def write_files():
    run = capture_sample()
    run.diagnose()
    run.accuracy()
    run.repair()
    run.plan(["fp8"], 0.5)
    run.save(FILE, sketches=True)
    text = gzip.decompress(FILE.read_bytes()).decode()
    for folder in (FILE.parents[2], Path(ax.__file__).parents[1], sys.prefix):
        assert str(folder) not in text, "The file holds a local path."
    lines = [f"{json.dumps(name)}: {json.dumps(part)}" for name, part in contents(ax.load(FILE)).items()]
    READ_BY_THE_RELEASE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write_files()

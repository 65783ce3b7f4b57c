import gzip
import json
import math
import os
import pickle
import random
import subprocess
import sys
import tracemalloc
import types
import typing

import file_format
import pandas as pd
import pytest
import torch
from helpers import load_case
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch import nn

import ampexplore as ax
from ampexplore.model import codec
from ampexplore.model.file import FORMAT
from ampexplore.model.recording import Recording

FORMAT_1 = file_format.FILES / "format-1.ampx"
QUICK = {
    "deadline": None,
    "derandomize": True,
    "database": None,
    "phases": [Phase.generate],
    "suppress_health_check": list(HealthCheck),
}


class Apply(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


LAYERS = {
    "linear": lambda: nn.Linear(8, 8),
    "norm": lambda: nn.LayerNorm(8),
    "dropout": lambda: nn.Dropout(0.3),
    "softmax": lambda: nn.Softmax(-1),
    "overflow": lambda: Apply(lambda x: x.half() * 6e4),
    "log": lambda: Apply(torch.log),
    "promote": lambda: Apply(lambda x: x + torch.ones(8)),
    "crash": lambda: Apply(lambda x: torch.ones(4, 8).index_add(0, torch.arange(4), x.half())),
    "checkpoint": lambda: Apply(lambda x: torch.utils.checkpoint.checkpoint(torch.tanh, x, use_reentrant=False)),
}


def assert_same(loaded, run):
    assert loaded.stages == tuple(stage for stage in run.stages if stage in run._captured.recording.stages)
    for stage in loaded.stages:
        pd.testing.assert_frame_equal(loaded.table(stage), run.table(stage), check_exact=True)
        assert loaded.table(stage).attrs == run.table(stage).attrs
        assert loaded.notes(stage) == run.notes(stage)
    pd.testing.assert_frame_equal(loaded.saved_tensors(), run.saved_tensors(), check_exact=True)
    assert loaded.findings == run.findings
    is_same = repr(loaded._captured.recording) == repr(run._captured.recording)
    assert is_same


@settings(max_examples=12, **QUICK)
@given(
    layers=st.lists(st.tuples(st.text(min_size=1), st.sampled_from(list(LAYERS))), min_size=1, max_size=5),
    dtype=st.sampled_from(["float16", "bfloat16"]),
    mode=st.sampled_from(["train", "no_grad", "inference"]),
    rules=st.sampled_from(["cpu", "cuda"]),
    diagnosed=st.booleans(),
)
def test_saving_and_loading_keeps_every_table_and_finding(tmp_path, layers, dtype, mode, rules, diagnosed):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8))
    for index, (name, kind) in enumerate(layers):
        model.add_module(f"{index + 1}{name.replace('.', '')}", LAYERS[kind]())
    run = ax.capture(model, torch.randn(4, 8) * 3, dtype=dtype, mode=mode, rules=rules, loss=lambda y: y.float().sum())
    if diagnosed:
        run.diagnose()
    assert_same(ax.load(run.save(tmp_path / "run.ampx")), run)


def test_compiled_stages_and_measurements_are_kept(tmp_path):
    run = ax.capture(*load_case("attention_scores_overflow").build(), dtype="float16", loss=lambda y: y.float().sum())
    run.table("aot_backward")
    assert run.diagnose()[0].severity == "error"
    accuracy = run.accuracy()
    loaded = ax.load(run.save(tmp_path / "run.ampx"))
    assert_same(loaded, run)
    assert "aot_backward" in loaded.stages
    pd.testing.assert_frame_equal(loaded.accuracy(), accuracy)
    with pytest.raises(RuntimeError, match="loaded from a file"):
        loaded.repair()


PLAIN = {
    str: ["", "inf", "7", '\u00e9\n"</script>', "\udc80"],
    int: [0, -1, 2**70],
    float: [0.0, 0.1, 5e-324, math.inf, -math.inf, math.nan],
    bool: [False, True],
    types.NoneType: [None],
}


def anything(hint, choose):
    """Any data that fits a type, so that fields which no sample fills are covered too."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if codec.is_record(hint):
        return hint(**{field.name: anything(field.hint, choose) for field in codec.fields_of(hint)})
    if origin in (typing.Union, types.UnionType):
        return anything(choose(parts), choose)
    if origin is dict:
        return {anything(parts[0], choose): anything(parts[1], choose) for _ in range(choose([0, 1, 2]))}
    if origin is list or (origin is tuple and parts[-1] is ...):
        return origin(anything(parts[0], choose) for _ in range(choose([0, 1, 2])))
    if origin is tuple:
        return tuple(anything(part, choose) for part in parts)
    return choose(parts if origin is typing.Literal else PLAIN[hint])


def test_every_field_survives():
    for seed in range(100):
        recording = anything(Recording, random.Random(seed).choice)
        recording.stages = {stage.name: stage for stage in recording.stages.values()}
        decoded = codec.decode(json.loads(json.dumps(codec.encode(recording), allow_nan=False)))
        decoded.by_id.clear()
        is_same = repr(decoded) == repr(recording)  # Too long for pytest to compare.
        assert is_same, seed


def test_the_saved_shape_changes_only_by_decision():
    pinned, now = json.loads(file_format.SHAPE.read_text()), file_format.shape()
    assert file_format.breaking_changes(pinned, now) == [], "Old files break. See docs/reference/file-format.md."
    assert now == pinned, "Old files still open. If these fields are for ever: python tests/file_format.py pin"


@pytest.mark.parametrize(
    ("now", "breaks"),
    [
        ({"A.x": "int = 0", "A.y": "str = ''", "B.z": "int"}, False),
        ({"A.x": "int = 1"}, True),
        ({"A.x": "int = 0", "A.y": "str"}, True),
        ({}, True),
    ],
)
def test_only_additions_with_defaults_keep_a_format(now, breaks):
    assert bool(file_format.breaking_changes({"A.x": "int = 0"}, now)) == breaks


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_file_of_each_format_opens_for_ever(version):
    path = file_format.FILES / f"format-{version}.ampx"
    run = ax.load(path)
    assert file_format.contents(run) == json.loads(path.with_suffix(".tables.json").read_text())
    first = run.findings[0]
    assert (first.severity, first.file) == ("error", "sample.py")
    assert "q @ k.mT" in file_format.SAMPLE.splitlines()[first.line - 1]
    assert len(run.accuracy()) > 0


def test_a_loaded_capture_needs_no_torch(tmp_path):
    code = f"""
import sys
sys.modules["torch"] = None
import ampexplore as ax
run = ax.load({str(FORMAT_1)!r})
run.save("again.ampx")
for stage in run.stages:
    run.table(stage), run.to_graphviz(stage).source, run.graph(stage), run.flow(stage)
run.explore(), run.saved_tensors(), run.accuracy(), run.to_html("report.html")
print(run, run.findings)
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "sample.py" in done.stdout
    assert_same(ax.load(tmp_path / "again.ampx"), ax.load(FORMAT_1))


def edited(change):
    header, body = map(json.loads, gzip.decompress(FORMAT_1.read_bytes()).splitlines())
    change(header, body)
    return gzip.compress(f"{json.dumps(header)}\n{json.dumps(body)}\n".encode())


def nodes(body):
    return body["recording"]["stages"]["eager"]["nodes"]


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


HEADER = b'{"kind":"ampexplore capture","format":1}\n'
BAD_FILES = {
    "is empty": lambda: b"",
    "is not a saved capture: it looks like a pickle": lambda: pickle.dumps({}),
    "looks like a zip archive": lambda: b"PK\x03\x04" + bytes(30),
    "looks like a web page": lambda: b"<!doctype html>",
    "Git LFS pointer": lambda: b"version https://git-lfs.github.com/spec/v1\n",
    "has been unpacked": lambda: gzip.decompress(FORMAT_1.read_bytes()),
    "copied as text": lambda: FORMAT_1.read_bytes().decode(errors="replace").encode(),
    "holds something else": lambda: gzip.compress(b'{"traceEvents": []}'),
    "holds another gzip file": lambda: gzip.compress(FORMAT_1.read_bytes()),
    "is damaged": lambda: flipped(FORMAT_1.read_bytes(), len(FORMAT_1.read_bytes()) - 6),
    "format 99, from the newer ampexplore 9.0": lambda: edited(lambda h, b: h.update(format=99, written_by="9.0")),
    r"nodes\[3\].op should be of type str, not 7": lambda: edited(lambda h, b: nodes(b)[3].update(op=7)),
    r"nodes\[0\] lacks 'call'": lambda: edited(lambda h, b: nodes(b)[0].pop("call")),
    r"nodes\[0\].kind should be one of": lambda: edited(lambda h, b: nodes(b)[0].update(kind="new")),
    r"scopes\[0\].parent should be .* earlier": lambda: edited(lambda h, b: b["scopes"][0].update(parent=0)),
    "reads one that is not before it": lambda: edited(lambda h, b: nodes(b).reverse()),
    "has no eager stage": lambda: edited(lambda h, b: b["recording"].pop("stages")),
    "nested too deeply": lambda: gzip.compress(HEADER + b"[" * 10**6),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_names_its_cause(tmp_path, cause):
    (path := tmp_path / "bad.ampx").write_bytes(BAD_FILES[cause]())
    with pytest.raises(ValueError, match=f"bad.ampx .*{cause}"):
        ax.load(path)


def test_a_file_cut_anywhere_is_called_cut_off(tmp_path):
    whole = FORMAT_1.read_bytes()
    for length in [*range(1, 120), *range(120, len(whole), 97), *range(len(whole) - 12, len(whole))]:
        (path := tmp_path / "cut.ampx").write_bytes(whole[:length])
        with pytest.raises(ValueError, match="is cut off"):
            ax.load(path)


def test_fields_of_a_later_version_are_ignored(tmp_path):
    (path := tmp_path / "later.ampx").write_bytes(edited(lambda h, b: nodes(b)[0].update(added_later=[1])))
    assert_same(ax.load(path), ax.load(FORMAT_1))


def test_a_file_that_unpacks_past_the_limit_is_not_unpacked(tmp_path):
    ten_gigabytes = gzip.compress(HEADER) + gzip.compress(b" " * 2**24) * 640
    (path := tmp_path / "huge.ampx").write_bytes(ten_gigabytes)
    tracemalloc.start()
    with pytest.raises(ValueError, match="more than the limit of 268,435,456 bytes"):
        ax.load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 300 * 2**20
    with pytest.raises(ValueError, match="limit of 1,000 bytes"):
        ax.load(FORMAT_1, max_bytes=1000)


def test_a_failed_save_leaves_the_earlier_file(tmp_path, monkeypatch):
    (path := tmp_path / "run.ampx").write_bytes(b"earlier")

    def disk_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match=r"Cannot write .*run.ampx: No space left"):
        ax.load(FORMAT_1).save(path)
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("run.ampx", b"earlier")]


def test_paths_that_cannot_work(tmp_path):
    with pytest.raises(FileNotFoundError, match="no folder"):
        ax.load(FORMAT_1).save(tmp_path / "missing" / "run.ampx")
    with pytest.raises(IsADirectoryError, match="is a folder"):
        ax.load(tmp_path)
    with pytest.raises(FileNotFoundError, match="There is no file"):
        ax.load(tmp_path / "run.ampx")

"""What pins the file format: the shape of the saved dataclasses, and a file of each format.

python tests/file_format.py pin      after adding fields with defaults; refuses what would break old files
python tests/file_format.py freeze   writes the shape and the sample file of a format that no release has yet
"""

import json
import linecache
import sys
import types
import typing
from pathlib import Path

import ampexplore as ax
from ampexplore.model import codec
from ampexplore.model.file import FORMAT
from ampexplore.model.recording import Recording

FILES = Path(__file__).parent / "files"
SHAPE = FILES / f"format-{FORMAT}.shape.json"

SAMPLE = """\
import torch
from torch import nn

import ampexplore as ax


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qk, self.v = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        q = k = self.qk(x)
        scores = (q @ k.mT) * 64**-0.5
        return (scores.softmax(-1) @ self.v(x)).float().mean()


torch.manual_seed(0)
run = ax.capture(Attention(), torch.randn(2, 6, 64) * 70, dtype="float16", rules="cuda")
run.table("aot_backward")
run.diagnose()
run.accuracy()
run.decompose(run.table().query("call == 'softmax'").id.iloc[0])
"""
PINNED_COLUMNS = ["id", "inputs", "phase", "op", "call", "module", "file", "line", "out_dtypes", "out_shapes", "reason"]


def shape():
    """Each field as "Class.field": its type and default. Each word that a Literal allows is a line of its own."""
    lines, seen = {}, set()

    def spell(hint, place):
        origin, parts = typing.get_origin(hint), typing.get_args(hint)
        if codec.is_record(hint):
            if hint not in seen:
                seen.add(hint)
                for name, inner, default in codec.fields_of(hint):
                    field = f"{hint.__name__}.{name}"
                    lines[field] = spell(inner, field) + _spell_default(default)
            return hint.__name__
        if origin is typing.Literal:
            lines.update({f"{place} {word!r}": "allowed" for word in parts})
            return "word"
        inner = [spell(part, place) for part in parts]
        if origin in (typing.Union, types.UnionType):
            return " | ".join(inner)
        if origin:
            return f"{origin.__name__}[{', '.join(inner)}]"
        return {...: "...", types.NoneType: "None"}.get(hint) or hint.__name__

    spell(Recording, "")
    return dict(sorted(lines.items()))


def _spell_default(default):
    if default is codec.REQUIRED:
        return ""
    return f" = {type(default).__name__}()" if codec.is_record(type(default)) else f" = {default!r}"


def breaking_changes(pinned, now):
    """An old file leaves out every field that had its default, so a changed default misreads it too."""
    old_classes = {field.partition(".")[0] for field in pinned}
    changes = [
        f"{field} was {was}, is {now.get(field, 'gone')}" for field, was in pinned.items() if now.get(field) != was
    ]
    return changes + [
        f"{field} is new and has no default"
        for field, kind in now.items()
        if field not in pinned and field.partition(".")[0] in old_classes and kind != "allowed" and " = " not in kind
    ]


def contents(run):
    """What a file must still give, in any later version."""
    return {
        stage: json.loads(run.table(stage)[[*PINNED_COLUMNS, "max_abs", "nonfinite"]].to_json(orient="values"))
        for stage in run._captured.recording.stages
    }


def _write_json(path, rows):
    lines = (f"{json.dumps(key)}: {json.dumps(row)}" for key, row in rows.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def pin():
    if changes := breaking_changes(json.loads(SHAPE.read_text()), shape()):
        sys.exit("These changes need a new format, and a reader for the old one:\n" + "\n".join(changes))
    _write_json(SHAPE, shape())


def freeze():
    linecache.cache["sample.py"] = (len(SAMPLE), None, SAMPLE.splitlines(keepends=True), "sample.py")
    names = {"__name__": "sample"}
    exec(compile(SAMPLE, "sample.py", "exec"), names)
    text = json.dumps(codec.encode(names["run"]._captured.recording))
    assert not any(folder in text for folder in (str(FILES.parents[1]), sys.prefix)), "The sample holds a local path."
    path = names["run"].save(FILES / f"format-{FORMAT}.ampx")
    _write_json(path.with_suffix(".tables.json"), contents(ax.load(path)))
    _write_json(SHAPE, shape())


if __name__ == "__main__":
    commands = {"pin": pin, "freeze": freeze}
    if len(sys.argv) != 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]]()

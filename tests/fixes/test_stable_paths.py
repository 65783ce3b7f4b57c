"""With random branches and writes between the statements of a stable rewrite, every path keeps its result."""

import itertools
import random
import runpy

import pytest
import torch

import ampexplore as ax
from ampexplore.fixes import stable
from ampexplore.fixes.workspace import Workspace

# What makes `p`, and what is computed from it.
FORMS = [
    ("torch.sigmoid({})", "torch.log(1 - p)"),
    ("({}).sigmoid()", "torch.log(p) * y + torch.log1p(-p)"),
    ("torch.softmax({}, dim)", "p.log()"),
    ("torch.exp({})", "p.sum(dim).log()"),
    ("torch.exp({})", "torch.log(1 + p)"),
    ("torch.exp({})", "torch.log1p(-p)"),
    ("torch.sigmoid({})", "F.binary_cross_entropy(p, y)"),
]
OPERANDS = ["h", "h * 2", "box.h", "h[:]"]
HARMLESS = ["w = y * 2", "w = torch.tanh(h) + p.mean()", "w = p", "w = len(y)", "pass"]
HARMFUL = [
    *("p = p * y", "p *= y", "p.mul_(y)", "p[0] = 0.25", "p.data.mul_(0.5)", "torch.mul(p, y, out=p)", "halve(p)"),
    *("h = h * 2", "h *= 2", "h.mul_(2)", "alias.mul_(2)", "alias[0] = -3", "box.h = h * 3", "touch()", "dim = 0"),
    *("w = (p := p * y)", "w, p = p, y", "w = halve(p)", "w = F.relu(h, True)", "w = [p.mul_(y) for _ in 'a']"),
    *("for p in [y]: pass", "view = p[0]; view *= 0.5"),
]
BLOCKS = ["{}", "if a:\n    {}", "if not b:\n    {}", "if a:\n    pass\nelse:\n    {}", "for _ in range(b):\n    {}"]
USES = ["out = {}", "out = {}", "out = (halve(p) if a else y).sum() + {}", "out = sum({} for p in ([y] if b else [p]))"]
ENDINGS = ["return out", "return out + p.sum()", "if a:\n    p *= 2\nreturn out", "if b:\n    del p\nreturn out"]
HEAD = """\
import types
import torch
import torch.nn.functional as F
def halve(x):
    return x.mul_(0.5)
"""


def random_function(name, rng):
    made, used = rng.choice(FORMS)
    lines = ["alias, box, dim = h, types.SimpleNamespace(h=h), -1", "touch = lambda: alias.mul_(2)"]
    lines.append(f"p = {made.format(rng.choice(OPERANDS))}")
    for _ in range(rng.randrange(3)):
        lines.append(rng.choice(BLOCKS).format(rng.choice(rng.choice([HARMLESS, HARMFUL]))))
    lines += [rng.choice(USES).format(used), rng.choice(ENDINGS)]
    body = "".join(f"    {line}\n" for line in "\n".join(lines).splitlines())
    return f"def {name}(h, y, a, b):\n{body}"


def results(function, h, y):
    return [function(h.clone(), y.clone(), a, b) for a, b in itertools.product([0, 1], repeat=2)]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
def test_a_stable_rewrite_equals_the_original_on_every_path(seed, tmp_path):
    rng, names = random.Random(seed), [f"f{number}" for number in range(120)]
    file = tmp_path / "model.py"
    file.write_text(HEAD + "".join(random_function(name, rng) for name in names))
    before = runpy.run_path(str(file))
    h, y = -0.1 - torch.rand(3, 4, dtype=torch.float64), torch.rand(3, 4, dtype=torch.float64)

    def one_path_of_each():
        return [before[name](h.clone(), y.clone(), 0, 0) for name in names]

    captured = ax.capture(one_path_of_each, (), autocast=False, mode="no_grad")._captured
    editor = Workspace(captured.program, captured.recording, [str(file)]).editors[str(file)]
    uses = [number for number, line in enumerate(editor.source.lines, 1) if line.startswith("    out = ")]
    proposals = [next(stable.proposals(editor, line), None) for line in uses]
    file.write_text(editor.source.edited(edit for proposal in proposals if proposal for edit in proposal.edits))
    after = runpy.run_path(str(file))

    assert 20 < sum(map(bool, proposals)) < 100
    for name in names:
        got, wanted = results(after[name], h, y), results(before[name], h, y)
        torch.testing.assert_close(got, wanted, rtol=1e-9, atol=1e-12, equal_nan=True, msg=name)

"""The printed text of each kind of result, in full. Other tests assert on data, and leave the wording to these."""

import re

import pandas as pd
import pytest
import torch
from expecttest import assert_expected_inline
from torch import nn

import ampexplore as ax
from ampexplore.model.accuracy import CallSite
from ampexplore.model.comparison import Compared, Place
from ampexplore.model.finding import Finding
from ampexplore.model.recording import Recording, Source
from ampexplore.model.repair import SavedRepair
from ampexplore.view import comparison, display, findings, repair_display
from ampexplore.view.noted_table import noted

FILE = "/project/model.py"
SOURCES = {FILE: Source("model.py", {3: "    scores = q @ k.T", 9: "loss = model(x)"})}
PATCH = "--- a/model.py\n+++ b/model.py\n@@ -3 +3 @@\n-    scores = q @ k.T\n+    scores = q.float() @ k.float().T\n"


@pytest.fixture
def recording():
    settings = ax.capture(torch.sin, torch.ones(1))._captured.recording.settings
    return Recording("model", settings, "2", sources=SOURCES)


def without_line_numbers(result):
    return re.sub(r"test_results_as_text\.py:\d+", "test.py:L", str(result))


def test_findings(recording):
    overflow = Finding("overflow", "error", "It overflows.", "Use float32.", FILE, 3, "attn", patch=PATCH)
    overflow.user_file, overflow.user_line, overflow.confirmed = FILE, 9, "The outputs are finite."
    note = Finding("recast", "note", "It is cast twice.", "Cast it once:\nw = w.half()", phase="backward")
    blocks = findings.finding_blocks(recording, [overflow, note])
    blocks += findings.coverage_blocks([overflow, note], ["Ranges."], ["The compiler."])
    assert_expected_inline(
        display.as_text(blocks),
        """\

error [overflow] model.py:3 in attn
  > scores = q @ k.T
  called from model.py:9: loss = model(x)
  It overflows.
  Fix: Use float32.
      --- a/model.py
      +++ b/model.py
      @@ -3 +3 @@
      -    scores = q @ k.T
      +    scores = q.float() @ k.float().T
  Confirmed: The outputs are finite.

note [recast] (backward)
  It is cast twice.
  Fix (not run): Cast it once:
      w = w.half()

Not checked:
  - The compiler.""",
    )


def test_a_crash_comes_first_in_the_summary():
    def project(half, full):
        return torch.mm(half, full)

    run = ax.capture(project, (torch.ones(2, 2).half(), torch.ones(2, 2)), autocast=False)
    top = without_line_numbers(run).partition("\n\n")[0]
    assert_expected_inline(
        top.replace(str(run.exception), "TORCH'S MESSAGE"),
        """\
RuntimeError in forward at test.py:L
  TORCH'S MESSAGE
  mm got float16 (half) and float32 (full), with autocast off.""",
    )


def test_a_repair(recording):
    sites = [CallSite("attn", "matmul", FILE, 3)]
    repair = SavedRepair(True, ["Keep 1 call site.", "It ran 4 times."], 0.0, sites=sites, patch=PATCH)
    assert_expected_inline(
        display.as_text(repair_display.blocks(repair, recording)),
        """\
Keep 1 call site.
  attn  matmul  model.py:3  scores = q @ k.T
It ran 4 times.
Run it repaired under `apply()`, or paste `code`.
Or apply `patch`, which has been run too:
--- a/model.py
+++ b/model.py
@@ -3 +3 @@
-    scores = q @ k.T
+    scores = q.float() @ k.float().T""",
    )


def test_a_comparison():
    places = [Place("attn", "matmul", FILE, 3, "forward", side) for side in "ab"]
    found = Compared(("old", "new"), ("a", "b"), (SOURCES, SOURCES), places=places)
    found.notes = ["The runs differ in logic, first at `matmul`.", "Two calls have no counterpart."]
    assert_expected_inline(
        comparison.as_text(found),
        """\
The runs differ in logic, first at `matmul`.
  a: model.py:3  scores = q @ k.T
  b: model.py:3  scores = q @ k.T
Two calls have no counterpart.""",
    )


def test_a_diff():
    def scores(x):
        products = x @ x
        return products.relu()

    runs = [ax.capture(scores, torch.full((2, 2), 300.0), dtype=dtype) for dtype in ("fp16", "bf16")]
    assert_expected_inline(
        without_line_numbers(ax.diff(*runs)),
        """\
float16 against bfloat16: 1 cause and 1 consequence, in 2 calls

1. test.py:L  matmul
   > products = x @ x
   float16:  fp32 -> runs in fp16; 4 inf or NaN
   bfloat16: fp32 -> runs in bf16
   matmul makes inf or NaN only in float16. It runs in float16 against bfloat16.
   then test.py:L: relu passes on inf or NaN only in float16. It runs in float16
        against bfloat16.

This compares ops and dtypes, and no values. ax.compare(a, b) compares those.""",
    )


def test_a_table_with_notes():
    assert_expected_inline(
        repr(noted(pd.DataFrame({"call": ["sum"]}), ["It is exact."])),
        """\
It is exact.
  call
0  sum""",
    )


def test_a_plan_says_which_of_its_layers_its_code_leaves_out():
    class Gated(nn.Linear):
        def forward(self, x):
            return super().forward(x) * x.sigmoid()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), Gated(32, 32), nn.Linear(32, 32), nn.Linear(32, 32))
    model[2].register_forward_hook(lambda module, args, output: output * 2)
    run = ax.capture(model, torch.randn(4, 32), mode="no_grad")
    plan = run.what_if("fp8")
    assert_expected_inline(
        "\n".join(display.wrapped(re.sub(r"0\.\d+", "E", note)) for note in plan.notes[:2]),
        """\
4 of 4 eligible layers are cheap, with their FLOPs 100% in fp8. The relative L2 error against
float32 is E (as captured it is E).
`code` leaves out 2 layers that this counts as cheap, with 50% of the FLOPs: 1 and 2. It converts
only a plain nn.Linear in sizes that CUDA's kernels take, and a comment in it says more.""",
    )
    assert str(plan).split() == " ".join(plan.notes).split()
    assert run._captured.recording.plan.notes == plan.notes  # So a report and a saved file say it too.
    assert len(run.what_if({"0": "fp8", "3": "fp8"}).notes) == len(plan.notes) - 1

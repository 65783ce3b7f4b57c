"""How a stage is folded into rows."""

import torch
from expecttest import assert_expected_inline
from torch import nn

import ampexplore as ax
from ampexplore import demo_model
from ampexplore.view.outline import outline


def picture(run, stage="eager", which=0):
    def lines(rows, depth):
        for row in (row for row in rows if not row.quiet):
            change = row.change and f"[{row.change.reason}: {row.change.text}]"
            yield "  " * depth + " ".join(filter(None, (row.label, row.detail, ", ".join(row.dtypes), change)))
            yield from lines(row.children, depth + 1) if row.open else ()

    return "\n".join(lines(outline(run._captured.recording, run._captured.stage(stage))[which].rows, 0))


def test_a_transformer_under_cudas_rules():
    assert_expected_inline(
        picture(ax.capture(*demo_model.build(), rules="cuda")),
        """\
embedding embed float32
blocks.0 Block float16, float32 [inside: 3 autocast, 3 promotion]
  layer_norm ln1 float32
  attn Attention float16, float32 [inside: 2 autocast, 1 promotion]
    linear qkv float16 [autocast: runs linear in fp16]
    mul float16
    matmul float16
    add float32 [promotion: fp16 with fp32 mask]
    softmax float32
    matmul float16 [autocast: runs matmul in fp16]
    flatten float16
    linear proj float16
  add float32 [promotion: fp32 with fp16]
  layer_norm ln2 float32
  mlp Sequential float16 [inside: 1 autocast]
    linear [0] float16 [autocast: runs linear in fp16]
    gelu [1] float16
    linear [2] float16
  add float32 [promotion: fp32 with fp16]
blocks.1 … blocks.3 ×3, as blocks.0 float16, float32 [inside: 9 autocast, 9 promotion]
layer_norm norm float32
linear head float16 [autocast: runs linear in fp16]
flatten int64
cross_entropy float16, float32 [autocast: runs nll_loss in fp32]""",
    )


def test_compiled_stages_fold_alike():
    run = ax.capture(*demo_model.build(), rules="cuda")
    for stage in ("dynamo", "aot_forward", "aot_backward", "aot_inference"):
        assert "×3, as blocks" in picture(run, stage) or "×2, as blocks" in picture(run, stage)


def test_a_loop_is_folded():
    def recur(h, w):
        for _ in range(50):
            h = (h @ w).tanh()
        return h

    assert_expected_inline(
        picture(ax.capture(recur, (torch.ones(2, 2).bfloat16(),) * 2)),
        """\
matmul bfloat16
tanh bfloat16
×49 more as the 2 rows above bfloat16""",
    )


def test_a_block_that_differs_is_not_folded_away():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2)) for _ in range(6)))
    model[4][0].weight.data.fill_(1e6)
    top = [line for line in picture(ax.capture(model, torch.ones(2), dtype="fp16")).splitlines() if line[0] != " "]
    assert any(line.startswith("[4] Sequential") for line in top)
    assert any("…" in line for line in top)


def test_the_gradient_that_starts_backward_is_not_shown_as_saved():
    x = torch.ones(4, requires_grad=True)
    run = ax.capture(lambda x: x.half() * torch.ones(4), x)
    (first, *_) = outline(run._captured.recording, run._captured.stage("eager"))[1].rows
    assert first.label == "mul backward"
    assert first.sides == [("saved", "float32", "float32")]

    run = ax.capture(lambda x: (x * 2).half(), x)
    assert [row.sides for row in outline(run._captured.recording, run._captured.stage("eager"))[1].rows] == [[], []]

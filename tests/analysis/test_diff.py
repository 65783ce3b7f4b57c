"""`ax.diff`."""

from html.parser import HTMLParser

import pytest
import torch
from helpers import line_of, load_case, one, rows
from models import gpt2
from torch import nn

import ampexplore as ax


def before_and_after(name):
    case = load_case(name)
    fixed = case.SETTINGS | getattr(case, "FIXED_SETTINGS", {})
    return case, ax.capture(*case.build(), **case.SETTINGS), ax.capture(*case.build(fixed=True), **fixed)


def causes(difference):
    table = difference.table()
    assert table.cause.isna().is_monotonic_decreasing  # Causes come first.
    assert table.cause.loc[table.cause.dropna()].isna().all()
    return table[table.cause.isna()]


@pytest.mark.parametrize("stage", ["aot", "aot_backward", "aot_forward", "dynamo"])
def test_an_undecorated_function_crashes_in_eager_and_runs_compiled(stage):
    case, run, _ = before_and_after("undecorated_function")
    row = one(ax.diff((run, "eager"), (run, stage)).table())
    assert (row.kind, row.phase, row.file, row.line) == (
        "error",
        "backward",
        case.__file__,
        line_of(case.Project, "back = g"),
    )
    assert (row.a_in_dtypes, row.b_dtype, row.b_error) == (("float16", "float32"), "float16", None)
    assert "same dtype" in row.a_error
    assert "torch.compile traces backward under the autocast state" in row.why


@pytest.mark.parametrize("rules", ["cpu", "cuda"])
def test_a_float32_island_gets_a_float16_backward(rules):
    case = load_case("compiled_backward_overflow")
    run = ax.capture(*case.build(), **case.SETTINGS, rules=rules)
    row = one(ax.diff(run, (run, "aot")).table())
    assert (row.kind, row.phase, row.module, row.call) == ("dtype", "backward", "head", "linear")
    assert (row.line, row.a_dtype, row.b_dtype) == (line_of(case.Net, "guess = "), "float32", "float16")
    assert one(run.table("aot_backward"), id=row.b_id).module == "head"
    assert not ax.diff(run, (run, "aot_forward"))
    fixed = ax.capture(*case.build(fixed=True), dtype="float16", autocast=False, rules=rules)
    assert not ax.diff(fixed, (fixed, "aot"))
    assert one(ax.diff((run, "aot"), (fixed, "aot")).table()).module == "head"


def test_a_healthy_model_is_quiet_and_a_setting_is_one_cause():
    model, args, kwargs = gpt2(layers=1)
    run = ax.capture(model, args, kwargs, dtype="bf16", rules="cuda")
    for other in (
        (run, "aot"),
        (run, "dynamo"),
        ax.capture(model, args, kwargs, dtype="bf16", rules="cuda", mode="inference"),
    ):
        found = ax.diff(run, other)
        assert not found and found._comparison.compared > 25

    swapped = ax.diff(run, ax.capture(model, args, kwargs, dtype="fp16", rules="cuda"))
    row = one(causes(swapped))
    assert (row.module, row.a_dtype, row.b_dtype, len(swapped) > 15) == (
        "transformer.h.0.attn.c_attn",
        "bfloat16",
        "float16",
        True,
    )
    row = one(causes(ax.diff(run, ax.capture(model, args, kwargs, dtype="bf16", rules="cpu"))))
    assert (row.call, row.a_dtype, row.b_dtype) == ("pow", "float32", "bfloat16")
    assert "float32 list for CUDA, and on no list for CPU" in row.why
    assert len(causes(ax.diff(run, ax.capture(model, args, kwargs, autocast=False)))) == 1


def test_what_does_not_follow_autocasts_dtype_is_a_cause_of_its_own():
    def fn(x, w):
        h = x @ w
        mixed = h + x.half()
        return mixed.sin(), (h * 1e4).square()

    args = torch.ones(2, 2), torch.ones(2, 2)
    table = causes(ax.diff(*(ax.capture(fn, args, dtype=dtype, mode="no_grad") for dtype in ("fp16", "bf16"))))
    assert list(zip(table.call, table.kind, table.b_dtype, strict=True)) == [
        ("matmul", "dtype", "bfloat16"),
        ("add", "dtype", "float32"),
        ("square", "nonfinite", "bfloat16"),
    ]


def test_training_against_the_fused_path_of_inference():
    layer, x = (
        nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2).eval(),
        torch.randn(2, 3, 8),
    )
    with torch.autocast("cpu"):
        trained = layer(x).dtype
        with torch.inference_mode():
            assert (trained, layer(x).dtype) == (torch.float32, torch.bfloat16)
    run = ax.capture(layer, x)
    row = one(causes(ax.diff(run, ax.capture(layer, x, mode="inference"))))
    assert (row.module, row.a_out_dtypes, row.b_out_dtypes) == ("layers.0", ("float32",), ("bfloat16",))
    assert not ax.diff(run, (run, "aot"))  # Dynamo keeps attention whole, where eager opens it.


@pytest.mark.parametrize(
    ("name", "first", "cured"),
    [
        ("island_without_upcast", ("cast", "float"), "error"),
        ("rms_sum_of_squares", ("cast", "float"), "nonfinite"),
        ("rotary_float_undone", ("dtype", "matmul"), "dtype"),
        ("separate_bias_promotes", ("cast", "add"), "dtype"),
        ("frozen_weights_recast", ("cast", "linear"), "cast"),
    ],
)
def test_a_fix_on_other_lines_comes_before_what_it_cures(name, first, cured):
    table = ax.diff(*before_and_after(name)[1:]).table()
    assert (table.kind[0], table.call[0]) == first
    assert cured in set(table[table.cause == 0].kind)


def test_calls_are_paired_by_site_when_one_side_has_more():
    def fn(x, extra):
        for _ in range(extra):
            x = x.sin() * 2
        y = (x @ x).sin()
        return y.float() if extra else y

    a, b = (ax.capture(fn, (torch.ones(2, 2), extra), mode="no_grad") for extra in (0, 3))
    row = one(ax.diff(a, b).table())
    assert (row.call, row.line, row.a_id, row.b_out_dtypes) == ("float", line_of(fn, "y.float()"), None, ("float32",))
    assert "Calls that only b has: 6, the first being sin" in repr(ax.diff(a, b))


def test_a_raise_of_the_codes_own_and_the_same_crash_on_both_sides():
    def fn(x):
        y = x @ x
        if y.dtype is torch.float16:
            raise ValueError("no halves")
        return y.float()

    a, b = (ax.capture(fn, torch.ones(2, 2), dtype=dtype) for dtype in ("fp16", "bf16"))
    row = one(ax.diff(a, b).table(), kind="error")
    assert (row.line, row.a_error, row.b_error) == (line_of(fn, "raise"), "ValueError: no halves", None)
    assert not rows(ax.diff(a, b).table(), call="float")
    assert not ax.diff(a, a)
    assert "Both raise at" in repr(ax.diff(a, a))


def test_saved_captures(tmp_path):
    _, a, b = before_and_after("rotary_float_undone")
    loaded = [ax.load(run.save(tmp_path / f"{index}.ampx")) for index, run in enumerate((a, b))]
    table = ax.diff(a, b).table()
    assert len(table) and ax.diff(*loaded).table().equals(table)


def test_html_is_static_and_text_stays_text():
    def fn(x):
        assert (x @ x).dtype is torch.bfloat16, "<script>alert(1)</script>"

    model = nn.ModuleDict({"<img src=x>": nn.Linear(2, 2)})
    runs = [ax.capture(lambda x: fn(model["<img src=x>"](x)), torch.ones(2, 2), dtype=d) for d in ("fp16", "bf16")]
    tags, text, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), text.append
    parser.feed(ax.diff(*runs)._repr_html_())
    assert tags <= set("div p table colgroup col tr th td b span details summary".split())
    assert "<script>alert(1)</script>" in "".join(text)


def test_bad_arguments():
    run = ax.capture(lambda x: x.sin(), torch.ones(2, requires_grad=True))
    with pytest.raises(TypeError, match="b must be a capture, or a pair"):
        ax.diff(run, "aot")
    with pytest.raises(ValueError, match="no stage 'compiled'"):
        ax.diff(run, (run, "compiled"))
    with pytest.raises(ValueError, match="no pass in common"):
        ax.diff((run, "aot_forward"), (run, "aot_backward"))
    assert list(ax.diff(run, run).table().columns[:6]) == ["kind", "phase", "module", "call", "file", "line"]

"""The report, opened from disk in a browser."""

import base64
import csv
import gzip
import io
import json
import re
import runpy
import shutil
import subprocess
import sys
import xml.etree.ElementTree as ET
from pathlib import Path

import pages
import pytest
import torch
from helpers import line_of, load_case, one, rows
from models import gpt2
from pages import check_every_stage, copied, downloaded, pick_stage, pick_view, press, search, viewer_of, visit
from playwright.sync_api import expect
from torch import nn

import ampexplore as ax
from ampexplore import demo_model
from ampexplore.model.dtypes import FORMATS
from ampexplore.view import levels

NASTY = "=1+1</script><img src=x onerror=\"alert(1)\"> \\N '日本', <!--"


def report(run, folder, stages="eager", **options):
    return run.to_html(folder / "r.html", stages, **options).as_uri()


def capture_case(name):
    case = load_case(name)
    return ax.capture(*case.build(), **case.SETTINGS)


def svg_text(path):
    return " ".join(ET.parse(path).getroot().itertext())


def csv_rows(text):
    return list(csv.reader(io.StringIO(text, newline="")))


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    run = ax.capture(*demo_model.build(), rules="cuda")
    return run, run.to_html(tmp_path_factory.mktemp("demo") / "demo.html").as_uri()


@pytest.mark.slow
def test_five_stages_of_gpt2(browser, tmp_path):
    run = ax.capture(*gpt2(), dtype="bf16")
    with visit(browser, report(run, tmp_path, pages.STAGES)) as page:
        check_every_stage(viewer_of(page))


@pytest.mark.slow
def test_five_stages_of_pretrained_gpt2(browser, tmp_path, pretrained_gpt2):
    from transformers import AutoModelForCausalLM

    ids = torch.arange(100, 108)[None]
    run = ax.capture(AutoModelForCausalLM.from_pretrained(pretrained_gpt2).train(), ids, {"labels": ids}, dtype="bf16")
    with visit(browser, report(run, tmp_path, pages.STAGES)) as page:
        check_every_stage(viewer_of(page))


def test_backward_is_drawn_from_the_gradient_that_starts_it(browser, tmp_path):
    run = ax.capture(nn.Linear(8, 4), torch.ones(2, 8), dtype="bf16")
    assert "<b>gradient</b> bfloat16" in run.to_graphviz().source
    with visit(browser, report(run, tmp_path)) as page:
        viewer_of(page).get_by_text("Backward", exact=True).click()
        expect(viewer_of(page).locator(".box.input")).to_have_text(re.compile(r"^gradient 2×4\s*bf16$"))


def test_by_default_it_holds_the_stages_of_the_mode(browser, demo):
    with visit(browser, demo[1]) as page:
        expect(viewer_of(page).locator("[data-stage]")).to_have_text(["Eager", "Dynamo", "AOT forward", "AOT backward"])


def test_from_a_promotion_to_its_line_its_derivative_and_back(browser, demo):
    with visit(browser, demo[1]) as page:
        viewer = viewer_of(page)
        expect(viewer.locator(".note", has_text="promotion: fp16 with fp32 mask")).to_be_visible()
        viewer.locator(".box", has_text="mask").click()
        panel = viewer.locator("aside")
        expect(panel).to_contain_text("operand 2 (blocks.0.attn.mask) is float32")
        expect(panel.locator(".source .here")).to_contain_text("scores = scores + self.mask")
        panel.get_by_text("Backward op").click()
        expect(viewer.locator(".box.selected")).to_contain_text("add backward")
        expect(viewer.locator(".box.selected")).to_be_in_viewport()
        panel.get_by_text("Forward op").click()
        expect(viewer.locator(".box.selected")).to_contain_text("mask")


def test_from_an_aot_node_to_dynamo_and_eager(browser, demo):
    run, url = demo
    product = one(run.table("aot_forward"), module="blocks.0.attn.qkv", op="aten.addmm.default")
    with visit(browser, url) as page:
        viewer = viewer_of(page)
        pick_stage(viewer, "aot_forward")
        viewer.locator(f"[data-node={product.id}]").click()
        for node in (product.source_id, product.eager_id):
            viewer.locator(f"[data-twin={node}]").click()
            expect(viewer.locator(".box.selected")).to_have_attribute("data-node", node)
        pick_stage(viewer, "aot_forward")
        expect(viewer.locator(".box.selected")).to_have_attribute("data-node", product.id)


def test_from_a_backward_node_to_its_forward_its_aot_nodes_and_its_decomposition(browser, demo):
    run, url = demo
    products = {row.id for row in rows(run.table("aot_backward"), module="blocks.2.attn.proj", op="aten.mm.default")}
    with visit(browser, url) as page:
        viewer = viewer_of(page)
        search(viewer, "linear backward blocks.2.attn.proj")
        twin = viewer.locator("[data-twins=aot_backward] [data-twin]").first
        assert twin.get_attribute("data-twin") in products
        expect(viewer.locator("[data-twins=aot_forward]")).to_contain_text("addmm")
        pages.from_a_backward_node_to_its_forward(viewer, "blocks.1.attn.qkv")
        expect(viewer.locator("[data-twins=aot_backward]")).to_contain_text("mm")
        pages.from_a_node_to_its_decomposition(viewer, "gelu", "erf")


def test_the_decomposition_of_a_custom_backward_begins_with_the_forward_call(browser, tmp_path):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x**3

        @staticmethod
        def backward(ctx, gradient):
            return gradient.cos()

    run = ax.capture(lambda x: Cube.apply(x).sum(), torch.ones(2, requires_grad=True))
    with visit(browser, run.to_html(tmp_path / "report.html", "eager").as_uri()) as page:
        viewer = viewer_of(page)
        search(viewer, "cos")
        viewer.get_by_text("Decompose →").click()
        expect(viewer.locator(".dc-line").first).to_contain_text("Cube.apply(x)")


def test_from_a_finding_to_its_node_its_line_and_its_spike(browser, tmp_path):
    with visit(browser, report(capture_case("attention_scores_overflow"), tmp_path)) as page:
        pages.from_a_finding_to_its_node_line_and_spike(viewer_of(page), "matmul", "", "# culprit")


@pytest.mark.slow
def test_a_users_tasks_on_flan_t5(browser, tmp_path, pretrained):
    pretrained("google/flan-t5-small")
    exec(pages.FLAN_T5, names := {})
    with visit(browser, report(names["run"], tmp_path)) as page:
        pages.tasks_on_flan_t5(viewer_of(page))


def test_where_a_dtype_came_from_and_where_it_goes(browser, demo):
    with visit(browser, demo[1]) as page:
        viewer = viewer_of(page)
        story = viewer.locator(".lineage")
        search(viewer, "gelu blocks.0")
        expect(story).to_contain_text("fp16 comes from linear in mlp.0 (autocast's lower-precision list)")
        search(viewer, "softmax blocks.0")
        expect(story).to_contain_text("fp16 matmul in 0.attn (autocast)")


def test_search_and_filters(browser, demo):
    with visit(browser, demo[1]) as page:
        viewer = viewer_of(page)
        calls = viewer.locator(".box[data-node] b")
        viewer.get_by_label("Search").fill(f"demo_model.py:{line_of(demo_model.Attention, 'self.mask')}")
        expect(calls).to_have_text(["add"] * 4)
        viewer.get_by_label("Search").fill("blocks.3.mlp")
        expect(calls).to_have_text(["linear", "gelu", "linear"])
        viewer.get_by_label("Search").fill("blocks.3.attn")
        viewer.get_by_label("Filter").select_option("float32")
        expect(calls).to_have_text(["add", "softmax"])
        viewer.get_by_label("Filter").select_option("casts")
        expect(calls).to_have_text(["linear", "matmul", "linear"])
        viewer.get_by_label("Search").fill("no such op")
        expect(viewer.locator("h2")).to_have_text("0 calls found")


def test_every_colour_has_its_figure_beside_it(browser, tmp_path):
    def step(x, w):
        return (x @ w).tanh().float()

    x, w = torch.full((4, 256), 1.001), torch.ones(256, 128, requires_grad=True)
    run = ax.capture(step, (x, w), dtype="fp16")
    with visit(browser, report(run, tmp_path)) as page:
        viewer = viewer_of(page)
        expect(viewer.locator("option[value=share]")).to_be_disabled()
        viewer.get_by_label("Colour").select_option("headroom")
        expect(viewer.locator(".box", has_text="matmul")).to_contain_text(f"{65504 / 256.25:.0f}× to limit")
        viewer.get_by_label("Colour").select_option("saved")
        expect(viewer.locator(".box", has_text="tanh")).to_contain_text("1 KiB saved")  # 4 × 128 × 2 bytes.
    run = ax.capture(lambda x, w: (x @ w).float().exp(), (torch.rand(8, 8), torch.rand(8, 8)))
    run.accuracy()
    with visit(browser, report(run, tmp_path)) as page:
        viewer = viewer_of(page)
        pick_view(viewer, "graph")
        viewer.get_by_label("Colour").select_option("share")
        expect(viewer.locator(".box", has_text="matmul")).to_contain_text(re.compile(r"(99|10\d)[.\d]*% of error"))


def test_the_limits_are_those_of_torch():
    for name, row in FORMATS.items():
        dtype = getattr(torch, name)
        info = torch.finfo(dtype)
        assert (row.largest, row.normal, 2.0**-row.fraction_bits) == (info.max, info.smallest_normal, info.eps)
        whole = torch.arange(row.exact_up_to - 1, row.exact_up_to + 2)
        assert (whole.double().to(dtype).double().long() == whole).tolist() == [True, True, False]
        if name != "float64":
            edge = torch.tensor([0.9, 1.1], dtype=torch.float64) * row.tiny / 2
            assert (edge.to(dtype).double() > 0).tolist() == [False, True]


def test_compiled_stages_have_lanes_and_no_ranges(browser, demo):
    with visit(browser, demo[1]) as page:
        viewer = viewer_of(page)
        pick_view(viewer, "flow")
        expect(viewer.locator(".ranges")).to_contain_text("above 65,504")
        picture = downloaded(viewer, "SVG")
        assert "CUDA rules (imitated)" in svg_text(picture)
        assert {text.get("stroke") for text in ET.parse(picture).findall(".//{*}text")} == {"none"}
        pick_stage(viewer, "aot_forward")
        expect(viewer.locator("[data-lane=float16]")).to_be_visible()
        expect(viewer.locator(".ranges")).to_have_count(0)


def test_the_source_view_names_each_lines_dtypes(browser, demo):
    with visit(browser, demo[1]) as page:
        viewer = viewer_of(page)
        pick_view(viewer, "source")
        line = viewer.locator(".row", has_text="scores.softmax(-1) @ v")
        expect(line.locator(".made .pill")).to_have_text(["fp32", "fp16"])
        for call in ("softmax", "matmul"):
            line.click()
            expect(viewer.locator("aside h3")).to_contain_text(call)


def test_the_table_and_its_csv_are_run_table(browser, demo):
    run, url = demo
    with visit(browser, url) as page:
        viewer = viewer_of(page)
        pick_view(viewer, "table")
        for stage in ("eager", "aot_backward"):
            pick_stage(viewer, stage)
            expect(viewer.get_by_role("columnheader")).to_have_text(list(run.table(stage).columns))
            saved = downloaded(viewer, "CSV").read_bytes().decode("utf-8-sig")
            assert csv_rows(saved) == csv_rows(run.table(stage).to_csv(index=False))


def test_graphviz_lays_out_branches_side_by_side(browser, tmp_path, dot):
    class Branches(nn.Module):
        def forward(self, x):
            return x.sin() + x.cos()

    run = ax.capture(nn.Sequential(nn.Linear(2, 2), Branches()), torch.ones(2))
    with visit(browser, report(run, tmp_path)) as page:
        viewer = viewer_of(page)
        viewer.get_by_role("button", name="Graphviz").click()
        viewer.locator(".node", has_text="Branches").click()
        sin, cos = (viewer.locator(".node", has_text=name) for name in ("sin", "cos"))
        before = sin.bounding_box()
        assert before["y"] == cos.bounding_box()["y"]
        page.mouse.move(before["x"] + 20, before["y"] + 20)
        page.mouse.down()
        page.mouse.move(before["x"] + 70, before["y"] + 20, steps=3)
        page.mouse.up()
        assert sin.bounding_box()["x"] == pytest.approx(before["x"] + 50, abs=1)
        viewer.get_by_label("Zoom in").click()
        assert sin.bounding_box()["width"] > before["width"] * 1.2
        sin.click()
        expect(viewer.locator("aside h3")).to_contain_text("sin")
        picture = downloaded(viewer, "SVG")
        assert "cos" in svg_text(picture)
        assert "var(" not in picture.read_text()


def test_a_level_over_the_budget_says_so(browser, tmp_path, dot, monkeypatch):
    monkeypatch.setattr(levels, "_MOST_LINES", 0)
    with visit(browser, report(ax.capture(torch.sin, torch.ones(2)), tmp_path)) as page:
        viewer_of(page).get_by_role("button", name="Graphviz").click()
        expect(page.locator(".nothing")).to_contain_text("left out of the report")


def test_without_dot_all_else_works(browser, tmp_path, monkeypatch):
    run = ax.capture(torch.sin, torch.ones(2))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert shutil.which("dot") is None
    with visit(browser, report(run, tmp_path)) as page:
        viewer = viewer_of(page)
        assert "sin" in svg_text(downloaded(viewer, "SVG"))
        viewer.get_by_role("button", name="Graphviz").click()
        expect(viewer.locator(".nothing")).to_contain_text("apt install graphviz")


def test_the_keyboard(browser, demo):
    with visit(browser, demo[1]) as page:
        viewer = viewer_of(page)
        viewer.locator(".box", has_text="embedding").click()
        steps = [
            ("ArrowDown", "layer_norm"),
            ("ArrowLeft", "▸ blocks.0"),
            ("ArrowDown", "▸ blocks.1 … blocks.3"),
            ("ArrowRight", "▸ blocks.1"),
            ("ArrowRight", "layer_norm"),
        ]
        for key, name in steps:
            page.keyboard.press(key)
            expect(viewer.locator(".box.selected b")).to_have_text(name)
        page.keyboard.press("2")
        expect(viewer.locator(".callout")).to_contain_text("layer_norm in blocks.1.ln1")
        page.keyboard.press("ArrowRight")
        expect(viewer.locator(".callout")).to_contain_text("linear in blocks.1.attn.qkv")
        page.keyboard.press("Escape")
        expect(viewer.locator(".selected")).to_have_count(0)


def test_keys_work_at_once_and_a_reload_keeps_the_view(browser, tmp_path):
    run = capture_case("attention_scores_overflow")
    with visit(browser, report(run, tmp_path)) as page:
        viewer = viewer_of(page)
        page.keyboard.press("ArrowDown")
        expect(viewer.locator(".box.selected b")).to_have_text("mul")
        for key, view in (("3", "decomposition"), ("5", "table")):
            page.keyboard.press(key)
            expect(viewer.locator(f"[data-view={view}]")).to_have_attribute("aria-selected", "true")
        viewer.get_by_label("Search").fill("mul")
        page.reload()
        expect(viewer_of(page).locator(".table .row.here")).to_contain_text("aten.mul")
        expect(viewer.get_by_label("Search")).to_have_value("mul")

        report(ax.capture(lambda x: x, torch.ones(2)), tmp_path)  # Another report in the same place starts afresh.
        page.reload()
        expect(viewer_of(page).locator("[data-view=graph]")).to_have_attribute("aria-selected", "true")
        expect(viewer.locator(".verdict")).to_contain_text("No op ran")


def test_dark_and_700_pixels_wide(browser, demo):
    with visit(browser, demo[1], width=700, color_scheme="dark") as page:
        viewer = viewer_of(page)
        if browser.browser_type.name == "firefox":  # Its driver cannot imitate a dark system.
            press(viewer, "Light or dark")
        expect(viewer.locator(".app")).to_have_css("background-color", "rgb(21, 23, 28)")
        assert viewer.locator("fieldset").count() == 0  # What needs a kernel is absent.
        search(viewer, "softmax")
        for view in ("graph", "flow", "decomposition", "source", "table", "cost"):
            pick_view(viewer, view)
            edges = viewer.locator("header button, .bar *, .tools *, .overview, .zoom, aside").evaluate_all(
                "all => all.map(one => one.getBoundingClientRect().right)"
            )
            assert max(edges) <= 700, view


def test_modules_open_and_close_and_repeats_are_folded(browser, demo):
    with visit(browser, demo[1]) as page:
        viewer = viewer_of(page)
        viewer.locator(".header", has_text="blocks.0").click()
        expect(viewer.locator(".box", has_text="qkv")).to_have_count(0)
        viewer.locator(".box", has_text="blocks.1 … blocks.3").click()
        viewer.locator(".box", has_text="blocks.2").click()
        viewer.locator(".box", has_text="attn").click()
        expect(viewer.locator(".box", has_text="qkv")).to_have_count(1)
        viewer.get_by_label("Every op").check()
        expect(viewer.locator(".box", has_text="_to_copy").first).to_be_attached()


def test_the_flow_view_shares_the_selection(browser, demo):
    with visit(browser, demo[1], width=900) as page:
        viewer = viewer_of(page)
        pick_view(viewer, "flow")
        viewer.locator(".overview").click(position={"x": 600, "y": 60})
        dot = viewer.locator(".dot", has_text="autograd").first
        node = dot.get_attribute("data-node")
        dot.locator(".mark").click()
        viewer.locator("[data-view=graph]").click()
        expect(viewer.locator(".box.selected")).to_have_attribute("data-node", node)


def test_a_float16_gradient_meets_a_float32_saved_tensor(browser, tmp_path):
    with visit(browser, report(capture_case("undecorated_function"), tmp_path)) as page:
        viewer = viewer_of(page)
        expect(viewer.locator(".failure")).to_contain_text("RuntimeError in backward")
        expect(viewer.locator(".note", has_text="fp16 gradient meets fp32 saved tensor w")).to_be_in_viewport()
        expect(viewer.locator("aside .source .here")).to_contain_text("back = g @ w.T")


def test_stages_without_a_graph_say_why(browser, tmp_path):
    run = ax.capture(nn.LSTM(2, 2), torch.ones(3, 2), autocast=False)
    with visit(browser, run.to_html(tmp_path / "r.html").as_uri()) as page:
        viewer = viewer_of(page)
        pick_stage(viewer, "dynamo")
        expect(viewer.locator(".nothing")).to_contain_text("Dynamo skipped")


SCORES = """\
import torch


class Scores(torch.nn.Module):
    def forward(self, q):
        scores = q @ q.T
        return scores.softmax(-1)
"""


@pytest.mark.parametrize("line_end", ["\n", "\r\n"], ids=["lf", "crlf"])
def test_the_fixes_that_a_report_hands_over_work(browser, tmp_path, monkeypatch, line_end):
    monkeypatch.chdir(tmp_path)
    file, x = tmp_path / "scores.py", torch.full((4, 4), 200.0)
    file.write_text(SCORES, newline=line_end)

    def is_finite(model):
        with torch.autocast("cpu", torch.float16):
            return bool(model(x).isfinite().all())

    model = runpy.run_path(str(file))["Scores"]()
    run = ax.capture(model, x, dtype="fp16", mode="no_grad")
    finding, repair = run.diagnose(compiled=False)[0], run.repair()
    with visit(browser, report(ax.load(run.save("run.ampx")), tmp_path)) as page:
        viewer = viewer_of(page)
        patch = copied(viewer.locator(".card"))
        viewer.get_by_role("tab", name="Repair").click(delay=120)
        expect(viewer.locator(".scroller.result")).to_contain_text(repair.notes[0])
        pieces = [copied(block) for block in viewer.locator(".scroller.result .snippet").all()]
    assert patch == finding.patch and len(repair.sites) == 1
    assert pieces == [piece for piece in (repair.patch, repair.code) if piece]
    assert not is_finite(model)
    exec(pieces[-1], {"model": model})
    assert is_finite(model)
    subprocess.run(["git", "apply"], input=patch.encode(), check=True)
    assert is_finite(runpy.run_path(str(file))["Scores"]())


def test_users_text_stays_text(browser, tmp_path, dot):
    class Raises(nn.Module):
        def forward(self, x):
            x = (x / 0).sin()  # </script><img src=x>
            raise ValueError(NASTY)

    Raises.__name__ = NASTY
    model = nn.Sequential()
    model.add_module(NASTY, Raises())
    for fn in (model[0], model):
        with visit(browser, report(ax.capture(fn, torch.ones(2)), tmp_path)) as page:
            viewer = viewer_of(page)
            expect(viewer.locator(".failure .message")).to_have_text(NASTY)
            viewer.locator(".box", has_text="div").click()
            expect(viewer.locator("aside")).to_contain_text("# </script><img src=x>")
            viewer.get_by_role("button", name="Graphviz").click()
            expect(viewer.locator(".node", has_text="sin")).to_be_visible()
            assert NASTY in svg_text(downloaded(viewer, "SVG"))
            for view in ("flow", "decomposition", "source", "cost", "table"):
                pick_view(viewer, view)
                assert page.locator("img").count() == 0
            names, first, *_ = csv_rows(downloaded(viewer, "CSV").read_bytes().decode("utf-8-sig"))
            assert first[names.index("module")] == (f"'{NASTY}" if fn is model else "")


def all_text(path):
    """The page, with its packed parts unpacked."""
    page = path.read_text(encoding="utf-8")
    state = json.loads(re.search(r'id="state">(.*?)</script>', page)[1])
    return page + "".join(gzip.decompress(base64.b64decode(pack)).decode() for pack in state["_packs"].values())


def test_a_report_for_sharing_has_no_source_and_no_paths(browser, tmp_path):
    def confidential(x, w):
        hush_hush = x @ w * 1e4
        if (hush_hush * hush_hush).sum() > 0:
            raise ValueError(f"cannot read '/data/our corpus/a.bin' or /home/someone/b.bin from {__file__}")

    secrets = ["hush_hush * hush_hush", "x @ w * 1e4", "our corpus", "/home/someone", Path(__file__).name]
    secrets += [str(Path(__file__).parent)]
    run = ax.capture(confidential, (torch.ones(2, 2),) * 2, dtype="fp16")
    overflow = capture_case("attention_scores_overflow")
    overflow.diagnose()
    for capture, hidden in ((run, secrets), (overflow, ["q @ k.mT", "attention_scores_overflow.py"])):
        shared = all_text(capture.to_html(tmp_path / "shared.html", source=False))
        assert [secret for secret in (*hidden, sys.prefix) if secret in shared] == []
        whole = all_text(capture.to_html(tmp_path / "whole.html"))
        assert [secret for secret in hidden if secret not in whole] == []
    with visit(browser, (tmp_path / "shared.html").as_uri()) as page:
        viewer = viewer_of(page)
        expect(viewer.locator(".box.selected")).to_contain_text("matmul")
        pick_view(viewer, "source")
        expect(viewer.locator(".nothing")).to_contain_text("left out")


def test_a_report_for_sharing_keeps_fixes_and_has_no_local_names_or_patches(browser, tmp_path):
    def confidential(clandestine, undercover):
        hush_hush = clandestine @ undercover
        torch._dynamo.graph_break()
        furtive = (hush_hush * hush_hush).sum()
        return furtive.rsqrt() * hush_hush

    run = ax.capture(confidential, (torch.full((2, 2), 20.0), torch.full((2, 2), 20.0).requires_grad_()), dtype="fp16")
    assert run.diagnose(compiled=False)[0].patch and run.repair().ok
    run.accuracy()
    secrets = ["clandestine", "undercover", "hush_hush", "furtive", "@@ -"]
    whole = all_text(run.to_html(tmp_path / "whole.html", ["eager", "dynamo", "aot_forward"]))
    assert [secret for secret in secrets if secret not in whole] == []
    shared = run.to_html(tmp_path / "shared.html", ["eager", "dynamo", "aot_forward"], source=False)
    assert [secret for secret in (*secrets, Path(__file__).name) if secret in all_text(shared)] == []
    with visit(browser, shared.as_uri()) as page:
        expect(viewer_of(page).locator(".card").first).to_contain_text(re.compile("Fix: .* The patch is left out"))


def test_a_report_holds_no_tensor_values(tmp_path):
    x = torch.arange(1.0, 10.0) * 1111
    text = all_text(ax.capture(torch.neg, x).to_html(tmp_path / "r.html", "eager"))
    assert [value for value in x.tolist() if str(value) in text] == [x.min(), x.median(), x.max()]


def test_a_loaded_capture_draws_without_torch(browser, demo, tmp_path):
    demo[0].save(tmp_path / "run.ampx")
    code = "import sys; sys.modules['torch'] = None; import ampexplore as ax; run = ax.load('run.ampx')"
    subprocess.run([sys.executable, "-c", f"{code}; run.explore(); run.to_html('r.html')"], cwd=tmp_path, check=True)
    with visit(browser, (tmp_path / "r.html").as_uri()) as page:
        pages.from_a_node_to_its_decomposition(viewer_of(page), "gelu", "erf")


def test_a_bad_destination_fails_before_any_stage_is_captured(tmp_path):
    calls = []
    run = ax.capture(calls.append, (1,))
    with pytest.raises(FileNotFoundError, match="no folder"):
        run.to_html(tmp_path / "missing" / "r.html")
    with pytest.raises(IsADirectoryError):
        run.to_html(tmp_path)
    with pytest.raises(ValueError, match="no stage 'aot'"):
        run.to_html(tmp_path / "r.html", ["dynamo", "aot"])
    assert (calls, list(tmp_path.iterdir())) == ([1], [])


def test_the_demo_command(tmp_path):
    done = subprocess.run([sys.executable, "-m", "ampexplore", "demo"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "aot_backward:" in done.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["ampexplore-demo.html"]


def test_an_incomplete_diagnosis_is_not_called_clean(browser, tmp_path):
    batches = iter(torch.randn(9, 4))
    run = ax.capture(lambda: next(batches).bfloat16().exp())
    assert not run.diagnose().complete
    with visit(browser, report(ax.load(run.save(tmp_path / "run.ampx")), tmp_path)) as page:
        banner = viewer_of(page).locator(".verdict")
        expect(banner).to_have_class("verdict incomplete")
        expect(banner).to_contain_text("does not repeat")

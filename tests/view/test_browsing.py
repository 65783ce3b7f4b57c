"""What the explorer draws and says, from a report in a browser."""

import csv
import io
import re
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from helpers import CASES, line_of, load_case
from pages import downloaded, pick_stage, pick_view, press, settle, viewer_of, visit
from playwright.sync_api import expect
from torch import nn
from torch.utils.checkpoint import checkpoint

import ampexplore as ax
from ampexplore import cli


def convolutions():
    return nn.Sequential(nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4), nn.ReLU(), nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm, self.body = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), convolutions()
        self.ln = nn.LayerNorm(4)
        layers = ("fc1", nn.Linear(4, 4)), ("act", nn.GELU()), ("fc2", nn.Linear(4, 4))
        self.head = nn.Sequential(OrderedDict(layers))

    def forward(self, x):
        x = self.body(self.norm(self.stem(x)))
        return (x + self.head(self.ln(x))).square().mean()


def opened(browser, run, folder, stages="eager", source=True, **options):
    return visit(browser, run.to_html(folder / "r.html", stages, source=source).as_uri(), **options)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    model, x = Net(), torch.randn(2, 4, 4, 4)
    optimizer = torch.optim.AdamW(model.parameters())
    with ax.record(rules="cuda") as run:
        with torch.autocast("cuda", torch.float16):
            loss = model(x)
        loss.backward()
        optimizer.step()
    return run, run.to_html(tmp_path_factory.mktemp("trained") / "r.html").as_uri()


@pytest.fixture
def viewer(browser, trained):
    with visit(browser, trained[1]) as page:
        yield viewer_of(page)


def box(viewer, text):
    return viewer.locator(".box", has_text=text).first


def test_backward_has_the_dtypes_that_ran_and_its_casts_on_the_way_out(browser, tmp_path):
    run = ax.capture(convolutions(), torch.randn(2, 4, 4, 4), dtype="fp16", rules="cuda")
    with opened(browser, run, tmp_path) as page:
        viewer = viewer_of(page)
        press(viewer, "Backward")
        expect(box(viewer, "conv2d backward").locator("> .pill")).to_have_text("fp16")
        expect(box(viewer, "conv2d backward").locator(".gives")).to_have_text("→fp32")
        row, cast = box(viewer, "conv2d backward").bounding_box(), viewer.locator(".diamond.t-float32").bounding_box()
        assert row["y"] + row["height"] / 2 < cast["y"] < row["y"] + row["height"] + 10
        assert "fp16→fp32" in downloaded(viewer, "SVG").read_text(encoding="utf-8")
        viewer.get_by_label("Filter").select_option("float32")
        expect(viewer.locator(".box b")).to_have_text(["group_norm backward", "relu backward", "group_norm backward"])
        pick_view(viewer, "flow")
        expect(viewer.locator(".dot.t-float16", has_text="conv2d bwd")).to_have_count(2)


def test_a_closed_module_has_the_dtypes_of_its_work(viewer):
    viewer.locator(".header", has_text="body").click()
    expect(box(viewer, "body").locator(".pill")).to_have_text(["fp16", "fp32"])


def test_a_recomputed_layer_is_drawn_in_its_block(browser, tmp_path):
    blocks = nn.ModuleDict({name: nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 4)) for name in ("a", "b")})

    def forward(x):
        for block in blocks.values():
            x = x + checkpoint(block, x, use_reentrant=False)
        return x

    with opened(browser, ax.capture(forward, torch.randn(2, 4)), tmp_path) as page:
        viewer = viewer_of(page)
        press(viewer, "Backward")
        modules = []
        for row in viewer.locator(".box", has_text=re.compile("^linear .*recomputed")).all():
            row.click()
            settle(viewer)
            modules.append(viewer.locator("aside h3 .muted").inner_text())
        assert modules == ["in b.0", "in b.2", "in a.0", "in a.2"]


def test_the_tables_filter_keeps_ops_and_not_their_calls(viewer):
    pick_view(viewer, "table")
    viewer.get_by_label("Filter").select_option("float32")
    saved = list(csv.DictReader(io.StringIO(downloaded(viewer, "CSV").read_text(encoding="utf-8-sig"))))
    ops = {row["op"].split(".")[1] for row in saved}
    assert {"native_group_norm", "native_group_norm_backward"} <= ops
    assert not ops & {"convolution", "convolution_backward", "addmm", "mm", "native_batch_norm"}
    assert {row["out_dtypes"] for row in saved if row["kind"] == "cast"} == {"('float32',)"}


def test_backward_stays_on_show(viewer, dot):
    box(viewer, "conv2d").click()
    press(viewer, "Backward")
    for change in (
        lambda: viewer.get_by_label("Colour").select_option("headroom"),
        lambda: press(viewer, "Light or dark"),
        lambda: press(viewer, "Graphviz"),
        viewer.page.reload,
        lambda: press(viewer, "Rows"),
    ):
        change()
        settle(viewer)
        expect(viewer.get_by_label("Pass").locator("[aria-pressed=true]")).to_have_text("Backward")
    pick_view(viewer, "flow")
    viewer.get_by_text("Graph →").click()
    expect(viewer.locator(".box.selected b")).to_have_text("conv2d")


def test_an_optimizers_step_opens_on_one_parameter(viewer):
    parameters = len(list(Net().parameters()))
    press(viewer, "Optimizer")
    box(viewer, "AdamW.step").click()
    expect(viewer.locator(".header").last).to_have_text(f"▾ stem.weight ×{parameters}")
    expect(viewer.locator(".box", has_text="addcdiv_")).to_have_count(1)
    expect(viewer.locator(".box").last).to_contain_text(f"{parameters - 1} more parameters")


def test_search_finds_what_is_on_the_screen(viewer):
    firsts = {"BatchNorm2d": "batch_norm", "fc1.weight": "linear", "promotion": "add", "fp32": "group_norm"}
    for words, first in {**firsts, "AdamW addcdiv": "addcdiv_"}.items():
        viewer.get_by_label("Search").fill(words)
        expect(viewer.locator(".box b").first).to_have_text(first)


def test_search_finds_the_captions_and_shapes_of_rows(viewer):
    firsts = {"statistics": "batch_norm", "fp32→fp16": "conv2d", "fp16 -> fp32": "group_norm", "4x4x1x1": "conv2d"}
    for words, first in firsts.items():
        viewer.get_by_label("Search").fill(words)
        expect(viewer.locator(".box b").first).to_have_text(first)
    viewer.get_by_label("Search").fill("")
    press(viewer, "Backward")
    viewer.get_by_label("Search").fill("grads")
    expect(viewer.locator(".box b").first).to_have_text("linear backward")


def test_a_saved_input_leads_to_the_forward_op_that_made_it(browser, tmp_path):
    run = ax.capture(nn.Sequential(nn.Linear(4, 4), nn.GELU()), torch.randn(2, 4))
    with opened(browser, run, tmp_path, ["aot_forward", "aot_backward"]) as page:
        viewer = viewer_of(page)
        pick_stage(viewer, "aot_backward")
        box(viewer, "gelu backward").click()
        expect(viewer.locator(".operands")).to_contain_text("saved from linear in 0")
        viewer.locator(".operands").get_by_role("button", name="linear in 0").click()
        expect(viewer.locator("[data-stage=aot_forward]")).to_have_attribute("aria-selected", "true")
        expect(viewer.locator(".box.selected b")).to_have_text("linear")


def test_an_op_on_the_float32_list_says_so_though_nothing_was_cast(viewer):
    box(viewer, "layer_norm").click()
    expect(viewer.locator("aside")).to_contain_text("layer_norm is on CUDA autocast's float32 list")
    expect(viewer.locator(".lineage")).to_contain_text("comes from this call (autocast's float32 list)")


def test_batch_norm_says_its_dtype_and_its_counter_has_no_lane(viewer):
    expect(viewer.locator(".note", has_text="runs in fp16, with statistics in fp32")).to_be_visible()
    pick_view(viewer, "flow")
    expect(viewer.locator("[data-lane]")).to_have_text(["fp32", "fp16"])


def test_remarks_are_not_called_notes(viewer):
    expect(viewer.locator(".remarks summary b")).to_have_text("About this capture")


def test_a_report_opens_on_the_accuracy(browser, tmp_path):
    run = ax.capture(nn.Linear(4, 4), torch.randn(2, 4))
    run.accuracy()
    with opened(browser, run, tmp_path) as page:
        expect(viewer_of(page).get_by_role("tab", name="Accuracy")).to_have_attribute("aria-selected", "true")
        expect(page.locator(".row", has_text="linear").first).to_be_visible()
        expect(page.locator("aside")).not_to_contain_text("Accuracy against float32")


def test_a_plan_says_why_a_layer_stays_wide(browser, tmp_path):
    sizes = {"large": (256, 256), "narrowing": (256, 32), "small": (32, 32)}
    model = nn.Sequential(OrderedDict((name, nn.Linear(*size, bias=False)) for name, size in sizes.items()))
    run = ax.capture(model, torch.randn(32, 256), autocast=False)
    plan = run.plan(["fp8"], tolerance=0.045, grad_tolerance=0.5)
    assert plan.formats == {"large": "fp8"}
    with opened(browser, run, tmp_path) as page:
        result = viewer_of(page).locator(".scroller.result")
        said = result.get_by_text("small stays wide").inner_text()
        # The three layers round alike, and the large one has 64 times the FLOPs.
        assert 32 < float(re.search(r"([\d.]+) times the squared error per FLOP saved", said)[1]) < 128
        fills = [int(re.search(r"(\d+)%", cell.get_attribute("style"))[1]) for cell in result.locator(".layer").all()]
        assert 2 * fills[0] < fills[1] < fills[2] / 2
        expect(result.locator("svg").last).to_contain_text("grad_tolerance 0.5")


class Normed(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x))


@pytest.mark.parametrize("container", [Normed, nn.Sequential])
def test_a_comparison_of_two_norms_names_their_eps(browser, tmp_path, container):
    first, x = nn.Linear(16, 16), torch.randn(8, 16)
    a, b = (container(first, nn.LayerNorm(16, eps)) for eps in (1e-5, 1e-3))
    found = ax.compare(ax.capture(a, x, mode="no_grad"), ax.capture(b, x, mode="no_grad"))
    with visit(browser, found.to_html(tmp_path / "gaps.html").as_uri()) as page:
        expect(page.locator("p").first).to_contain_text("eps is 1e-05 in a and 0.001 in b")
        expect(page.locator("body")).not_to_contain_text("ax.compare(")
        expect(page.locator("details[open]")).to_have_count(1)
        expect(page.locator("details[open]").get_by_text("self[1](self[0](x))")).to_have_count(
            2 * (container is Normed)
        )
        expect(page.get_by_text("what counts as equal in float32")).to_be_visible()
        band, curve = (
            page.locator(f".gaps svg {shape}").bounding_box() for shape in ("path >> nth=0", "polyline >> nth=1")
        )
        assert curve["y"] < band["y"] - 30


GROWING = """
import torch
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0)
for step in range(1, 99):
    with torch.autocast("cpu", torch.float16):
        loss = model(torch.full((2, 4), 1e6 if step == 28 else 1.2**step)).float().mean()
    loss.backward()
    optimizer.step()
"""


def test_a_watched_fault_has_its_step_and_the_headroom_before_it(browser, tmp_path):
    (tmp_path / "train.py").write_text(GROWING)
    report, saved = tmp_path / "watched.html", tmp_path / "watched.ampx"
    cli.main(["run", str(tmp_path / "train.py"), "--watch", "--html", str(report), "--save", str(saved)])
    with visit(browser, report.as_uri(), color_scheme="dark") as page:
        viewer = viewer_of(page)
        expect(viewer.locator(".verdict")).to_contain_text("Step 28:")
        viewer.get_by_role("tab", name="Steps before").click()
        result = viewer.locator(".scroller.result")
        expect(result).to_contain_text("last sampled at step 16, 12 steps before the fault")
        chart = result.locator("svg", has_text="Headroom")
        assert chart.locator("polyline").first.bounding_box()["width"] > 200
        expect(chart.locator("rect")).to_have_count(0)
        ink = viewer.locator(".app").evaluate("app => getComputedStyle(app).color")
        expect(chart.locator("text").first).to_have_css("fill", ink)
        expect(chart).to_contain_text("train.py:7")
    with opened(browser, ax.load(saved), tmp_path, source=False) as page:
        viewer_of(page).get_by_role("tab", name="Steps before").click()
        expect(page.locator("svg", has_text="Headroom")).not_to_contain_text(":7")


def test_a_confirmed_patch_stays_confirmed_without_its_source(browser, tmp_path, monkeypatch):
    monkeypatch.chdir(CASES / "optimizer_step")  # Elsewhere, the sentence would also name the patch's folder.
    case = load_case("clip_before_unscale")
    run = ax.capture(*case.build(), **case.SETTINGS)
    finding = run.diagnose(compiled=False)[0]
    assert finding.patch and finding.confirmed
    with opened(browser, run, tmp_path, source=False) as page:
        card = viewer_of(page).locator(".card").first
        expect(card).to_contain_text(f"Confirmed: {finding.confirmed}")
        expect(card).not_to_contain_text("not run")


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.w = nn.Linear(32, 32), nn.Parameter(torch.randn(2, 32, 96))

    def forward(self, x):
        out = torch._grouped_mm(x, self.w, offs=torch.tensor([8, 16], dtype=torch.int32))  # <img src=x>
        return out.square().mean() + self.router(x).float().mean()


def test_the_cost_view_leads_from_the_float32_flops_to_their_line(browser, tmp_path):
    model = nn.Sequential(OrderedDict(experts=Experts()))
    run = ax.capture(model, torch.randn(16, 32, requires_grad=True), dtype="bf16", rules="cuda")
    place = f"{Path(__file__).name}:{line_of(Experts, '_grouped_mm')}"
    with opened(browser, run, tmp_path, width=700) as page:
        viewer = viewer_of(page)
        page.keyboard.press("6")
        expect(viewer.locator("h2")).to_have_text("75% of the FLOPs run in float32")  # 96 of 96 + 32 columns.
        expect(viewer.locator("dd").first).to_contain_text(f"_grouped_mm at {place}")
        top = viewer.locator("tbody tr").nth(1)
        expect(top).to_be_in_viewport()
        expect(top.locator("[data-measure=flops]")).to_have_text(f"{3 * 2 * 16 * 32 * 96 / 1000:.0f} k")
        top.click()
        expect(viewer.locator("aside .source .here")).to_contain_text("<img src=x>")
        press(viewer, "Of these, casts")
        expect(top).to_contain_text("linear experts.router")
        press(viewer, "By module")
        expect(viewer.locator("tbody .item b")).to_contain_text(["▾ experts", "▾ router", "linear"])
    with opened(browser, run, tmp_path, source=False) as page:
        pick_view(viewer_of(page), "cost")
        expect(page.locator(".cost")).to_contain_text("_grouped_mm")
        expect(page.locator(".cost")).not_to_contain_text(Path(__file__).name)

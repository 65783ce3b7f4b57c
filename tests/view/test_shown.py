"""What a report says of gradients, optimizers, failures and NaN, in Chromium."""

import re
import subprocess
import xml.etree.ElementTree as ET

import pytest
import torch
from helpers import line_of
from pages import downloaded, pick_view, press, search, settle, viewer_of, visit
from playwright.sync_api import expect
from steps import mlp, recorded
from torch import nn

import ampexplore as ax

NOT_XML = "a\x0b\ufffe\uffff\udc80z"


def opened(browser, run, folder, width=1440):
    return visit(browser, run.to_html(folder / "report.html", "eager").as_uri(), width=width)


def click(target):
    target.click(delay=120)


def texts_of(svg):
    return [" ".join(text.itertext()) for text in ET.parse(svg).findall(".//{*}text")]


@pytest.fixture(scope="module")
def step(browser, tmp_path_factory):
    with opened(browser, recorded(mlp()), tmp_path_factory.mktemp("step")) as page:
        yield viewer_of(page)


def test_the_backward_of_a_step_with_an_optimizer_is_float16(step):
    pick_view(step, "graph")
    press(step, "Backward")
    layers = step.locator(".box", has_text=re.compile("(linear|layer_norm) backward"))
    expect(layers.locator("> .pill")).to_have_text(["fp16"] * 4)
    click(layers.first)
    expect(step.locator("aside h4")).to_contain_text("aten.mm.default")
    step.get_by_label("Filter").select_option("float32")
    expect(layers).to_have_count(0)
    step.get_by_label("Filter").select_option("")
    pick_view(step, "flow")
    expect(step.locator(".dot.t-float16", has_text="linear bwd")).to_have_count(3)


def test_the_optimizer_is_four_groups_and_four_columns(step):
    routines = ["unscale", "clip", "AdamW.step", "update"]
    pick_view(step, "graph")
    press(step, "Optimizer")
    expect(step.locator(".box b")).to_have_text([f"▸ {name}" for name in routines])
    click(step.locator(".box", has_text="AdamW.step"))
    click(step.locator(".box", has_text="addcdiv_").first)
    pick_view(step, "flow")
    assert step.locator(".dot > text:last-child").all_text_contents()[-4:] == routines
    expect(step.locator(".dot.selected")).to_contain_text("AdamW.step")
    last_divider, overview = (
        step.locator(".overview > .divider").last.bounding_box(),
        step.locator(".overview").bounding_box(),
    )
    assert last_divider["x"] - overview["x"] > 0.7 * overview["width"]


class Overflows(nn.Module):
    def forward(self, x, w):
        small = torch.tanh(x * 0.3)
        large = (small * 700) @ w
        return (large - large.mean()).softmax(-1)


@pytest.fixture(scope="module")
def overflow():
    model = nn.Sequential()
    model.add_module(NOT_XML, Overflows())
    model.forward = lambda x, w: model[0](x, w)
    run = ax.capture(model, (torch.ones(4, 8).half(), torch.full((8, 8), 100.0)), dtype="fp16", mode="no_grad")
    run.accuracy()
    return run


@pytest.fixture(scope="module")
def spoiled(browser, overflow, tmp_path_factory):
    with opened(browser, overflow, tmp_path_factory.mktemp("spoiled")) as page:
        yield viewer_of(page)


def test_accuracy_puts_the_overflow_first_and_promises_no_shares(spoiled):
    pick_view(spoiled, "result")
    first = spoiled.locator(".list .row:not(.head)").first
    expect(first).to_contain_text("matmul")
    expect(first.locator(".alarm").first).to_have_text("inf or NaN")
    expect(spoiled.locator(".bar")).not_to_contain_text("coloured")
    pick_view(spoiled, "graph")
    expect(spoiled.locator("option[value=share]")).to_be_disabled()


def test_a_search_for_nan_finds_the_calls_that_hold_it(spoiled):
    pick_view(spoiled, "graph")
    for words in ("nan", "Inf", "inf or NaN"):
        spoiled.get_by_label("Search").fill(words)
        expect(spoiled.locator(".box[data-node] b")).to_have_text(["matmul", "mean", "sub", "softmax"])
    spoiled.get_by_label("Search").fill("")


def test_saved_pictures_keep_findings_and_nan_and_are_xml(spoiled, overflow, dot):
    pick_view(spoiled, "graph")
    title = overflow.findings[0].message.split()[0]
    for layout in ("Graphviz", "Rows"):
        press(spoiled, layout)
        settle(spoiled)
        texts = texts_of(downloaded(spoiled, "SVG"))
        assert texts.count("inf or NaN") == 4 and "1" in texts
        assert any(text.startswith(f"1. error: {title}") for text in texts)
    pick_view(spoiled, "flow")
    assert any(text.startswith("1. error: ") for text in texts_of(downloaded(spoiled, "SVG")))
    drawn = subprocess.run(
        [dot, "-Tsvg"], input=overflow.to_graphviz().source.encode(), capture_output=True, check=True
    )
    assert "a z" in " ".join("".join(ET.fromstring(drawn.stdout).itertext()).split())


class Checked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        assert gradient.dtype == torch.float64
        return gradient


def attend(x, v):
    weights = nn.functional.layer_norm(Checked.apply(x), (8,)).softmax(-1)
    mixed = nn.functional.scaled_dot_product_attention(v[None, None], v[None, None], v[None, None])
    return nn.functional.cross_entropy(weights @ mixed[0, 0], torch.arange(8))


@pytest.fixture(scope="module")
def failed(browser, tmp_path_factory):
    run = ax.capture(attend, tuple(torch.randn(8, 8, requires_grad=True) for _ in "xv"), dtype="fp16", rules="cuda")
    with opened(browser, run, tmp_path_factory.mktemp("failed")) as page:
        yield viewer_of(page)


def test_a_failed_assert_in_a_custom_backward_lights_its_line(failed):
    pick_view(failed, "graph")
    press(failed, "Show the op →")
    expect(failed.locator("aside .source .here")).to_contain_text("assert gradient.dtype")
    expect(failed.locator(".bar h2")).to_have_text("Checked.backward raised")
    pick_view(failed, "source")
    expect(failed.locator(".row.here")).to_have_attribute("data-line", str(line_of(Checked, "assert")))


def test_a_matmuls_backward_names_the_tensors_that_it_speaks_of(failed):
    pick_view(failed, "graph")
    press(failed, "Backward")
    click(failed.locator(".box", has_text="matmul backward"))
    weights = f"the gradient for the result of softmax at test_shown.py:{line_of(attend, 'softmax')}"
    expect(failed.locator("aside")).to_contain_text(f"Autograd casts {weights} from float16 to float32")
    expect(failed.locator("aside")).to_contain_text(re.compile("mm computes the gradient for the result of"))


def test_the_decomposition_fits_in_1440_pixels(failed):
    pick_view(failed, "graph")
    for words in ("cross_entropy", "layer_norm", "scaled_dot_product"):
        search(failed, words)
        pick_view(failed, "decomposition")
        assert failed.locator(".dc-scroll").evaluate("table => table.scrollWidth - table.clientWidth") == 0
        pick_view(failed, "graph")

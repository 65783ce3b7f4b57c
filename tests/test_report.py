"""The report, opened from disk in Chromium."""

import subprocess
import sys

import pytest
import torch
from helpers import load_case, one
from models import gpt2
from pages import check_every_stage, pick_stage, visit
from playwright.sync_api import expect
from torch import nn

import ampexplore as ax
from ampexplore import demo_model

NASTY = '</script><img src=x onerror="alert(1)"> \\ 日本 <!--'


def viewer_of(page):
    page.wait_for_selector("[data-ready]")
    return page.locator(".ampexplore")


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    run = ax.capture(*demo_model.build(), rules="cuda")
    return run, run.to_html(tmp_path_factory.mktemp("demo") / "demo.html").as_uri()


def test_five_stages_of_gpt2(browser, tmp_path):
    run = ax.capture(*gpt2(), dtype="bf16")
    with visit(browser, run.to_html(tmp_path / "r.html", run.stages).as_uri()) as page:
        check_every_stage(viewer_of(page))


@pytest.mark.slow
def test_five_stages_of_pretrained_gpt2(browser, tmp_path, pretrained_gpt2):
    from transformers import AutoModelForCausalLM

    ids = torch.arange(100, 108)[None]
    run = ax.capture(AutoModelForCausalLM.from_pretrained(pretrained_gpt2).train(), ids, {"labels": ids}, dtype="bf16")
    with visit(browser, run.to_html(tmp_path / "r.html", run.stages).as_uri()) as page:
        check_every_stage(viewer_of(page))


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
        for link, node in (("Dynamo node", product.source_id), ("Eager op", product.eager_id)):
            viewer.get_by_text(link).click()
            expect(viewer.locator(".box.selected")).to_have_attribute("data-node", node)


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
        viewer.locator("[data-view=flow]").click()
        viewer.locator(".overview").click(position={"x": 700, "y": 60})
        dot = viewer.locator(".dot", has_text="autograd").first
        node = dot.get_attribute("data-node")
        dot.locator(".mark").click()
        viewer.locator("[data-view=graph]").click()
        expect(viewer.locator(".box.selected")).to_have_attribute("data-node", node)


def test_a_float16_gradient_meets_a_float32_saved_tensor(browser, tmp_path):
    case = load_case("undecorated_function")
    run = ax.capture(*case.build(), **case.SETTINGS)
    with visit(browser, run.to_html(tmp_path / "r.html").as_uri()) as page:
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


def test_users_text_stays_text(browser, tmp_path):
    class Raises(nn.Module):
        def forward(self, x):
            x = x / 0  # </script><img src=x>
            raise ValueError(NASTY)

    Raises.__name__ = NASTY
    model = nn.Sequential()
    model.add_module(NASTY, Raises())
    for fn in (model, model[0]):
        with visit(browser, ax.capture(fn, torch.ones(2)).to_html(tmp_path / "r.html", "eager").as_uri()) as page:
            viewer = viewer_of(page)
            expect(viewer.locator(".failure .message")).to_have_text(NASTY)
            viewer.locator(".box", has_text="div").click()
            expect(viewer.locator("aside")).to_contain_text("# </script><img src=x>")
            assert page.locator("img").count() == 0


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

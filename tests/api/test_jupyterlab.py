"""The magic and the widget in a real JupyterLab."""

import inspect
import subprocess
import sys

import pages
import pytest
from helpers import TESTS, load_case
from lab import command, evaluate, reopen_with_a_new_kernel, running_notebook, until
from pages import check_every_stage, pick_stage, press, viewer_of, visit
from playwright.sync_api import expect

NARROW = "tf.GPT2LMHeadModel(tf.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=200))"
SLOW_STAGE = 600_000
OVERFLOW = inspect.getsource(load_case("attention_scores_overflow"))


def see_five_stages(browser, folder, model):
    setup = f"import torch, transformers as tf\nmodel = {model}.train()\nids = torch.arange(100, 108)[None]"
    cells = f"%load_ext ampexplore\n{setup}", "%ampgraph --dtype bf16 model(ids, labels=ids)"
    with running_notebook(browser, folder, *cells) as page:
        viewer = viewer_of(page)
        viewer.locator("[data-stage=dynamo]").click()
        expect(viewer.get_by_role("status")).to_contain_text("tracing", timeout=60_000)
        check_every_stage(viewer, SLOW_STAGE)


@pytest.mark.slow
def test_five_stages_of_a_narrow_gpt2(browser, tmp_path):
    see_five_stages(browser, tmp_path, NARROW)


@pytest.mark.slow
def test_five_stages_of_pretrained_gpt2(browser, tmp_path, pretrained_gpt2):
    see_five_stages(browser, tmp_path, f"tf.AutoModelForCausalLM.from_pretrained({pretrained_gpt2!r})")


@pytest.mark.slow
def test_a_users_tasks_on_flan_t5(browser, tmp_path, pretrained):
    pretrained("google/flan-t5-small")
    with running_notebook(browser, tmp_path, pages.FLAN_T5, "explorer = run.explore()\nexplorer") as page:
        viewer = viewer_of(page)
        viewer.scroll_into_view_if_needed()
        pages.tasks_on_flan_t5(viewer)
        until(page, "run.table().set_index('id').op[explorer.selected]", "'aten.tanh.default'")


def test_a_users_tasks_and_the_controls(browser, tmp_path):
    setup = f"{OVERFLOW}\nimport ampexplore as ax\nrun = ax.capture(*build(), dtype='fp16')"
    with running_notebook(browser, tmp_path, setup, "explorer = run.explore()\nexplorer") as page:
        viewer = viewer_of(page)
        viewer.scroll_into_view_if_needed()
        expect(page.locator(".jp-RenderedHTML", has_text="Changes of precision").locator("p").first).to_be_hidden()
        pages.from_a_finding_to_its_node_line_and_spike(viewer, "matmul", "", "# culprit")
        pages.from_a_backward_node_to_its_forward(viewer, "qk")
        pages.from_a_node_to_its_decomposition(viewer, "softmax", "amax")
        until(page, "run.table().set_index('id').call[explorer.selected]", "'softmax'")

        press(viewer, "Diagnose")
        until(page, "run._captured.recording.diagnosis is not None", "True")
        press(viewer, "Repair")
        expect(viewer.locator(".scroller.result")).to_contain_text("float32", timeout=120_000)
        assert evaluate(page, "explorer.result.ok") == "True"

        viewer.get_by_label("Dtype", exact=True).select_option("bfloat16")
        expect(viewer.locator(".box .pill", has_text="bf16").first).to_be_visible()
        assert evaluate(page, "int(explorer.capture.table().nonfinite.sum())") == "0"
        press(viewer, "Compare")
        expect(viewer.locator(".scroller.result")).to_contain_text("bfloat16")
        press(viewer, "Accuracy")
        viewer.locator(".row", has_text="matmul").first.click()
        expect(viewer.locator("aside")).to_contain_text("of the output's error")

        viewer.get_by_label("Mode", exact=True).select_option("no_grad")
        expect(viewer.locator("[data-stage=aot_backward]")).to_have_count(0)
        viewer.get_by_label("Rules", exact=True).select_option("cuda")
        expect(viewer.locator(".remarks")).to_contain_text("imitated")
        settings = "(now := explorer.capture._captured.recording.settings).dtype, now.rules, now.imitated, now.mode"
        assert evaluate(page, settings) == "('bfloat16', 'cuda', True, 'no_grad')"

        command(page, "apputils:change-theme", theme="JupyterLab Dark")
        expect(viewer.locator(".app")).to_have_css("background-color", "rgb(21, 23, 28)")


SEVERAL = """
import threading, time, torch, ipywidgets, ampexplore as ax
threads, pause = set(), 0
@torch.compiler.disable
def note():
    threads.add(threading.current_thread().name)
    time.sleep(pause)
def square(a):
    note()
    return (a @ a).float()
run = ax.capture(square, torch.ones(2, 2))
explorer, graph, flow = run.explore(), run.graph(), run.flow()
ipywidgets.link((graph, "selected"), (flow, "selected"));
"""


@pytest.mark.slow
def test_widgets_compose_stay_apart_and_can_be_stopped(browser, tmp_path):
    with running_notebook(
        browser, tmp_path, SEVERAL, "ipywidgets.VBox([explorer, ipywidgets.HBox([graph, flow])])"
    ) as page:
        expect(page.locator("[data-ready]")).to_have_count(3, timeout=120_000)
        viewer, graph, flow = page.locator(".ampexplore").all()
        graph.locator(".box", has_text="float").click()
        expect(flow.locator(".dot.selected")).to_contain_text("float")
        expect(viewer.locator(".selected")).to_have_count(0)

        viewer.locator(".box", has_text="matmul").click()
        expect(viewer.locator("aside .source")).to_contain_text("In[1]:")
        expect(viewer.locator("aside .source .here")).to_contain_text("return (a @ a).float()")
        before = page.locator(".jp-Cell").count()
        page.keyboard.press("b")  # JupyterLab's shortcut for a new cell.
        pick_stage(viewer, "dynamo", 120_000)
        expect(viewer.locator(".box.selected")).to_contain_text("matmul")
        assert page.locator(".jp-Cell").count() == before
        assert evaluate(page, "explorer.selected, graph.selected, threads") == "('e2', 'e3', {'MainThread'})"
        evaluate(page, "setattr(explorer, 'selected', 'e3')")
        expect(viewer.locator(".box.selected")).to_have_attribute("data-node", "e3")

        evaluate(page, "globals().update(pause=600)")
        press(viewer, "Accuracy")
        expect(viewer.get_by_role("status")).to_contain_text("running in")
        press(viewer, "Stop")
        expect(viewer.get_by_role("status")).to_contain_text("Stopped.")
        assert evaluate(page, "explorer.result, torch.is_autocast_enabled('cpu')") == "(None, False)"


@pytest.mark.slow
def test_what_outlives_the_kernel(browser, tmp_path):
    setup = f"%load_ext ampexplore\n{OVERFLOW}\nmodel, (x,) = build()"
    line = "%ampgraph --dtype fp16 --mode no_grad"
    cells = setup, f"{line} model(x)", f"{line} --static model(x)"
    # JupyterLab says this of every widget whose kernel has gone.
    with running_notebook(browser, tmp_path, *cells, expected="widget model not found", color_scheme="null") as page:
        static = page.frame_locator("iframe[title=ampexplore]")
        static.locator("[data-ready]").wait_for(state="attached", timeout=120_000)
        command(page, "apputils:change-theme", theme="JupyterLab Dark")
        page.locator("iframe[title=ampexplore]").scroll_into_view_if_needed()  # A frame out of sight is not redrawn.
        expect(static.locator(".app")).to_have_css("background-color", "rgb(21, 23, 28)")
        reopen_with_a_new_kernel(page)
        verdict = page.locator(".jp-CodeCell", has_text="no_grad model(x)").locator(".jp-RenderedHTML")
        expect(verdict.get_by_text("float16 ends at 65,504")).to_be_visible()
        expect(verdict.get_by_text("Run the cell again")).to_be_visible()
        expect(page.get_by_text("Error displaying widget")).to_have_count(1)
        expect(page.get_by_text("Error displaying widget")).to_be_hidden()
        page.locator(".jp-CodeCell").last.scroll_into_view_if_needed()
        static.locator("[data-stage=dynamo]").click()
        expect(static.locator("[data-ready=dynamo] .box.selected")).to_contain_text("matmul")

    # The basic template, since the others load MathJax from elsewhere.
    convert = [sys.executable, "-m", "nbconvert", "--to=html", "--template=basic", "test.ipynb"]
    subprocess.run(convert, cwd=tmp_path, check=True, capture_output=True)
    with visit(browser, (tmp_path / "test.html").as_uri()) as page:
        expect(page.get_by_text("float16 ends at 65,504")).to_have_count(2)
        expect(page.frame_locator("iframe").locator(".box.selected")).to_contain_text("matmul")


@pytest.mark.slow
def test_a_cell_of_an_ops_matrix_opens_the_explorer(browser, tmp_path):
    source = (TESTS / "ops" / "cases" / "autocast_linear_relu2.py").read_text()
    cells = f"%load_ext ampexplore\n{source}\nx, w = example()", "%ampgraph --check --against reference op(x, w)"
    with running_notebook(browser, tmp_path, *cells) as page:
        page.locator(".ax-matrix button.wrong").first.click(timeout=120_000)
        expect(viewer_of(page)).to_contain_text("matmul raised", timeout=60_000)
        expect(viewer_of(page)).to_be_in_viewport()
        page.locator(".ax-matrix button[data-condition=AOTAutograd]").first.click()
        expect(viewer_of(page)).to_contain_text("(AOTAutograd)", timeout=60_000)

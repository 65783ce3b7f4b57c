"""The explorer's controls in one JupyterLab, whose page and kernel the tests share."""

import re

import nbformat
import pytest
from lab import command, evaluate, running_notebook, start_cell, until
from pages import copied, pick_stage, press, viewer_of
from playwright.sync_api import expect

SETUP = """
%load_ext ampexplore
import os, time, torch, ampexplore as ax
from ampexplore import progress

class Scores(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = torch.nn.Linear(4, 4, bias=False)
        torch.nn.init.eye_(self.proj.weight)

    def forward(self, x):
        q = self.proj(x)
        return (q @ q.T).softmax(-1)  # between $5 and $6

def wait_while(path):
    with progress.shown("Waiting") as report:
        while os.path.exists(path):
            report(str(time.time()))
            time.sleep(0.03)

runs = []
def counted(x):
    runs.append(1)
    if os.path.exists("slow"):
        wait_while("slow")
    return x @ x

x = torch.full((4, 4), 200.0)
"""
KERNEL = "window.jupyterapp.shell.currentWidget.sessionContext.session.kernel"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lab")


@pytest.fixture(scope="module")
def page(browser, folder):
    with running_notebook(browser, folder, SETUP, "") as page:
        yield page


@pytest.fixture(autouse=True)
def a_failed_test_leaves_the_kernel_free(folder):
    yield
    (folder / "slow").unlink(missing_ok=True)


def shown(page, source):
    start_cell(page, source)
    viewer = viewer_of(page)
    viewer.scroll_into_view_if_needed()
    return viewer


def overflowing(page):
    capture = "run = ax.capture(net, x, dtype='fp16', mode='no_grad')"
    return shown(page, f"net = Scores()\n{capture}\nexplorer = run.explore()\nexplorer")


def test_stop_answers_a_slow_click_while_progress_is_shown(page, folder):
    viewer = shown(page, "ax.capture(counted, x)")
    status = viewer.get_by_role("status")
    for _ in range(2):
        (folder / "slow").touch()
        press(viewer, "Diagnose")
        expect(status).to_contain_text("Waiting: ")
        viewer.locator("[data-view=source]").click(delay=200)
        expect(viewer.locator(".listing")).to_be_visible()
        press(viewer, "Stop")
        expect(status).to_contain_text("Stopped.")
        (folder / "slow").unlink()
        viewer.locator("[data-view=graph]").click(delay=120)
    press(viewer, "Diagnose")
    expect(status).to_contain_text("The diagnosis has ended. No errors or warnings")
    expect(viewer.locator(".verdict")).to_contain_text("after a diagnosis")


def test_a_double_click_starts_the_work_once(page):
    viewer = shown(page, "explorer = ax.capture(counted, x, dtype='fp16').explore()\nruns.clear()\nexplorer")
    viewer.get_by_role("button", name="Repair").dblclick(delay=30)
    expect(viewer.locator(".scroller.result tr:has(td)")).to_have_count(1)  # One row for each call site.
    assert evaluate(page, "len(runs) - explorer.result.runs") == "0"


@pytest.mark.parametrize("subshells", ["disabled", "perCommTarget"])
def test_work_behind_a_cell_says_so_and_can_be_called_off(page, folder, subshells):
    page.evaluate(f"() => {{ {KERNEL}.commsOverSubshells = '{subshells}'; }}")
    viewer = shown(page, "run = ax.capture(counted, x)\nruns.clear()\nrun")
    (folder / "cell").touch()
    page.evaluate(f'() => {{ {KERNEL}.requestExecute({{ code: \'wait_while("cell"); runs.append("cell")\' }}); }}')
    page.wait_for_function(f"{KERNEL}.status === 'busy'")
    press(viewer, "Accuracy")
    expect(viewer.get_by_role("status")).to_contain_text("Waiting for the kernel")
    expect(viewer.get_by_role("button", name="Repair")).to_be_disabled()
    press(viewer, "Stop")
    expect(viewer.get_by_role("status")).to_contain_text("Stopped.")
    (folder / "cell").unlink()
    assert evaluate(page, "runs") == "['cell']"
    press(viewer, "Accuracy")
    expect(viewer.locator(".row", has_text="matmul")).to_be_visible()


def test_the_keyboard_stays_in_the_explorer(page):
    viewer = overflowing(page)
    viewer.locator(".box", has_text="softmax").click(delay=120)
    page.keyboard.press("3")
    expect(viewer.locator(".dc-grid").first).to_be_visible()
    page.keyboard.type("dd")
    press(viewer, "Diagnose")  # It is disabled while it has the focus.
    page.keyboard.type("dd")
    press(viewer, "Dismiss")  # And this one goes.
    page.keyboard.type("dd4")
    expect(viewer.locator(".listing")).to_be_visible()
    expect(page.locator(".jp-Cell")).to_have_count(2)


def test_a_repair_stays_and_shows_on_an_empty_stage(page):
    hidden = "net = Scores()\nnet.forward = torch.compiler.disable(net.forward)"
    viewer = shown(page, f"{hidden}\nax.capture(lambda x: net(x), x, dtype='fp16', mode='no_grad')")
    pick_stage(viewer, "dynamo", 120_000)
    expect(viewer.locator(".box")).to_have_count(0)
    press(viewer, "Repair")
    expect(viewer.locator(".scroller.result pre").last).to_be_visible()
    press(viewer, "Accuracy")
    expect(viewer.locator(".row", has_text="matmul")).to_be_visible()
    viewer.get_by_role("tab", name="Repair").click(delay=120)
    code = viewer.locator(".scroller.result pre").first
    assert copied(viewer.locator(".scroller.result")) == code.text_content()


@pytest.mark.parametrize(
    ("expression", "again"),
    [("net(x)", "net(x)"), ("model.encoder(x)", "model.encoder(x)"), ("(x @ x.T).softmax(-1)", "repaired()")],
)
def test_the_pasted_repair_of_a_magics_expression_cures_it(page, expression, again):
    models = "net, model = Scores(), Scores()\nmodel.encoder = Scores()"
    viewer = shown(page, f"{models}\n%ampgraph --dtype fp16 --mode no_grad {expression}")
    press(viewer, "Repair")
    start_cell(page, copied(viewer.locator(".scroller.result .snippet").last))
    is_finite = "torch.autocast('cpu', torch.float16)(lambda: bool({}.isfinite().all()))()"
    until(page, is_finite.format(again), "True")
    assert evaluate(page, is_finite.format("model(x)")) == "False"  # No other model has been changed.


def test_compare_warns_only_if_the_model_has_changed(page):
    viewer = overflowing(page)
    for dtype, has_changed in (("bfloat16", False), ("float16", True)):
        if has_changed:
            evaluate(page, "net.proj.weight.data.mul_(2)")
        viewer.get_by_label("Dtype", exact=True).select_option(dtype)
        press(viewer, "Compare")
        expect(viewer.locator(".scroller.result")).to_contain_text("against")
        expect(viewer.get_by_role("img", name="The gap along the model")).to_have_count(int(not has_changed))
        expect(viewer.get_by_text("proj.weight has changed between the two captures")).to_have_count(int(has_changed))


def test_other_outputs_keep_their_dollars_and_a_later_cell_reaches_the_explorer(page):
    captures = "run, other = (ax.capture(net, x, dtype=dtype, mode='no_grad') for dtype in ('fp16', 'bf16'))"
    viewer = shown(page, f"net = Scores()\n{captures}\ndisplay(ax.diff(run, other))\nrun")
    page.evaluate(f"() => {KERNEL}.requestExecute({{ code: 'run.diagnose()' }}).done")
    expect(viewer.locator("aside")).to_contain_text("Confirmed")
    expect(page.locator(".jp-RenderedHTML", has_text="against").first).to_contain_text("between $5 and $6")


def test_the_decomposition_says_what_went_wrong(page):
    viewer = overflowing(page)
    evaluate(page, "setattr(run, 'decompose', lambda id: 1 / 0)")
    viewer.locator("[data-view=decomposition]").click(delay=120)
    expect(viewer.locator(".trees")).to_contain_text("matmul was not decomposed. ZeroDivisionError")


def test_a_replayed_cell_has_the_buttons(page):
    step = "with torch.autocast('cpu', torch.float16):\n    y = Scores()(x)\ny.sum().backward()"
    viewer = shown(page, f"%%ampgraph --replay\n{step}")
    expect(viewer.locator("fieldset button")).to_have_text(["Diagnose", "Accuracy", "Repair"])
    press(viewer, "Diagnose")
    expect(viewer.get_by_role("status")).to_contain_text("The diagnosis has ended")


def test_after_a_repair_is_pasted_the_capture_is_stale(page):
    viewer = shown(page, "net = Scores()\n%ampgraph --dtype fp16 --mode no_grad net(x)")
    press(viewer, "Repair")
    code = copied(viewer.locator(".scroller.result .snippet").last)
    page.evaluate(f"(code) => {KERNEL}.requestExecute({{ code }}).done", code)
    for work in ("Diagnose", "Repair"):
        press(viewer, work)
        expect(viewer.get_by_role("status")).to_contain_text(re.compile(r"^The model has changed.*Capture again\."))
        press(viewer, "Dismiss")


def test_a_saved_notebook_has_the_cells_own_verdict(page, folder):
    viewer = overflowing(page)
    viewer.get_by_label("Dtype", exact=True).select_option("bfloat16")
    expect(viewer.locator(".verdict.clean")).to_be_visible()
    press(viewer, "Diagnose")
    expect(viewer.get_by_role("status")).to_contain_text("The diagnosis has ended")
    command(page, "docmanager:save")
    verdict = nbformat.read(folder / "test.ipynb", 4).cells[-1].outputs[0].data["text/html"]
    assert re.findall(r">(error|warning)</b> \[<b>([\w-]+)</b>", verdict) == [("error", "overflow")]


PLANNED = """
class Slow(torch.nn.Sequential):
    def forward(self, x):
        if os.path.exists("slow"):
            wait_while("slow")
        return super().forward(x)

model = Slow(*(torch.nn.Linear(64, 64, bias=False) for _ in range(4)))
run = ax.capture(model, torch.randn(32, 64), autocast=False, mode="no_grad")
run.plan(["fp8"], tolerance=0.045)
explorer = run.explore()
explorer
"""


def test_the_slider_shows_the_tolerance_in_force(page, folder):
    viewer = shown(page, PLANNED)
    viewer.get_by_role("tab", name="Plan").click()
    slider, figure, status = viewer.get_by_label("Tolerance"), viewer.locator("output"), viewer.locator(".status")
    result = viewer.locator(".scroller.result")
    expect(result).to_contain_text("1 of 4 eligible layers")

    (folder / "slow").touch()
    slider.fill("1")
    expect(status).to_contain_text("Waiting: ")
    press(viewer, "Stop")
    expect(status).to_contain_text("Stopped.")
    expect(figure).to_have_text("0.045")
    expect(slider).to_have_value("0")

    slider.fill("0.5")
    expect(status).to_contain_text("Waiting: ")
    slider.fill("1")
    (folder / "slow").unlink()
    expect(result).to_contain_text("within 0.45")
    expect(result).to_contain_text("4 of 4 eligible layers")
    expect(figure).to_have_text("0.45")

    slider.focus()
    for tolerance in ("0.4", "0.36"):  # Each press is a twentieth of a factor of ten, and the slider keeps the keys.
        page.keyboard.press("ArrowLeft")
        expect(result).to_contain_text(f"within {tolerance} ")
        expect(figure).to_have_text(tolerance)
        expect(slider).to_be_focused()


CUSTOM_OP = """
@torch.library.custom_op("mine::scaled", mutates_args=())
def my_custom_op(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return left * right

a, w, layer = torch.ones(2, 4), torch.ones(4), torch.nn.Linear(4, 4)
%ampgraph --mode no_grad my_custom_op(a, w)
"""


def test_a_magics_call_is_shown_in_the_users_words(page):
    viewer = shown(page, CUSTOM_OP)
    expect(viewer.locator(".about .name")).to_have_text("my_custom_op(a, w)")
    expect(viewer.locator(".box.input b")).to_have_text(["a", "w"])
    viewer.locator(".box", has_text="returns").click()
    expect(viewer.locator("aside .source .here")).to_have_text("1my_custom_op(a, w)")
    viewer = shown(page, "%ampgraph layer(a)")
    viewer.locator(".box", has_text="linear").click()
    expect(viewer.locator("aside .source .here")).to_have_text("1layer(a)")


def test_the_cost_view_comes_from_the_kernel(page):
    viewer = overflowing(page)
    evaluate(page, "setattr(explorer, 'view', 'cost')")
    expect(viewer.locator(".cost dd").first).to_have_text(
        f"All {2 * 2 * 4**3} FLOPs of matrix products run in float16."
    )


def test_the_controls_end_with_the_kernel(page):
    """The last test of this file, since it ends the shared kernel."""
    viewer = overflowing(page)
    page.evaluate(f"() => {KERNEL}.restart()")
    expect(viewer.get_by_role("status")).to_contain_text("has gone")
    expect(viewer.get_by_label("Dtype", exact=True)).to_be_disabled()
    expect(viewer.get_by_role("button", name="Repair")).to_be_disabled()
    viewer.locator("[data-view=decomposition]").click(delay=120)
    expect(viewer.locator(".trees")).to_contain_text("has gone")
    viewer.locator("[data-view=graph]").click(delay=120)
    expect(viewer.locator(".box.selected")).to_contain_text("matmul")

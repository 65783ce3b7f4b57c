"""Drives the viewer in a browser."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect

STAGES = ("eager", "dynamo", "aot_forward", "aot_backward", "aot_inference")

expect.set_options(timeout=30_000)  # The machine may be busy.


@contextmanager
def visit(browser, url, origin=None, width=1400, expected="", **options):
    """Fails on an error in the page other than the `expected`, and on a request to anywhere but its own origin."""
    page = browser.new_page(viewport={"width": width, "height": 1000}, **options)
    trouble = []

    def gate(route):
        if route.request.url.startswith(origin or url):
            route.continue_()
        else:
            trouble.append(route.request.url)
            route.abort()

    page.route("**/*", gate)
    page.on("pageerror", lambda error: trouble.append(error.stack))
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    try:
        page.goto(url)
        yield page
        assert [text for text in trouble if not (expected and expected in text)] == [], trouble
    finally:
        page.close()


def viewer_of(page):
    page.wait_for_selector("[data-ready]", timeout=300_000)
    return page.locator(".ampexplore")


def press(within, name):
    """As a hand does it, with a pause between press and release."""
    within.get_by_role("button", name=name, exact=True).click(delay=120)


def copied(within):
    """What the first Copy button puts on the clipboard, as a paste brings it back."""
    within.get_by_role("button", name="Copy", exact=True).first.click(delay=120)
    expect(within.get_by_role("button", name="Copied")).to_be_visible()
    script = """() => {
      const area = document.body.appendChild(document.createElement("textarea"));
      area.focus({ preventScroll: true });
      window.pasted = new Promise((done) => { area.onpaste = (event) => done(event.clipboardData.getData("text")); });
      window.pasted.then(() => area.remove());
    }"""
    within.page.evaluate(script)
    within.page.keyboard.press("ControlOrMeta+v")
    return within.page.evaluate("window.pasted")


def settle(viewer):
    viewer.and_(viewer.page.locator("[data-ready]")).wait_for(timeout=120_000)


def pick_view(viewer, name):
    viewer.locator(f"[data-view={name}]").click()
    settle(viewer)


def search(viewer, words):
    """Select the first match."""
    viewer.get_by_label("Search").fill(words)
    viewer.get_by_label("Search").press("Enter")
    settle(viewer)
    viewer.get_by_label("Search").fill("")


KEEP_BLOBS = """() => {
    const stock = URL.createObjectURL;
    URL.createObjectURL = (blob) => stock(window.lastBlob = blob);
}"""


def downloaded(viewer, button):
    if viewer.page.context.browser.browser_type.name == "firefox":  # Its driver reports no downloads.
        viewer.page.evaluate(KEEP_BLOBS)
        viewer.get_by_role("button", name=button, exact=True).click()
        viewer.page.wait_for_function("window.lastBlob")
        content = viewer.page.evaluate("async () => [...new Uint8Array(await lastBlob.arrayBuffer())]")
        viewer.page.evaluate("delete window.lastBlob")
        with tempfile.NamedTemporaryFile(delete=False) as file:
            file.write(bytes(content))
        return Path(file.name)
    with viewer.page.expect_download() as download:
        viewer.get_by_role("button", name=button, exact=True).click()
    return download.value.path()


def pick_stage(viewer, name, timeout=30_000):
    viewer.locator(f"[data-stage={name}]").click()
    viewer.and_(viewer.page.locator(f"[data-ready={name}]")).wait_for(timeout=timeout)


def check_every_stage(viewer, timeout=30_000):
    """Each stage of a bfloat16 model draws boxes with their dtypes, and lanes."""
    for name in STAGES:
        pick_stage(viewer, name, timeout)
        assert viewer.locator(".box .pill", has_text="bf16").count() > 0, name
        assert viewer.locator(".box").count() == viewer.locator(".box > .pill").count(), name
        viewer.locator("[data-view=flow]").click()
        viewer.locator("[data-lane=bfloat16]").wait_for()
        viewer.locator("[data-view=graph]").click()
        viewer.locator(".box").first.wait_for()


# A user's tasks, which are done alike in the report and in JupyterLab.


def from_a_finding_to_its_node_line_and_spike(viewer, call, module, code):
    viewer.get_by_label("Close the details").click()
    expect(viewer.locator(".selected")).to_have_count(0)
    viewer.locator(".verdict").get_by_role("button", name="finding").click()
    viewer.locator(".card .link").first.click()
    expect(viewer.locator(".box.selected")).to_contain_text(call)
    expect(viewer.locator(".box.selected")).to_be_in_viewport()
    expect(viewer.locator("aside h3")).to_contain_text(module)
    node = viewer.locator(".box.selected").get_attribute("data-node")

    pick_view(viewer, "source")
    expect(viewer.locator(".row.here")).to_contain_text(code)
    expect(viewer.locator(".row.here .badge.error")).to_have_text("1")

    pick_view(viewer, "flow")
    expect(viewer.locator(".callout")).to_contain_text("inf or NaN")
    spike, overflow = viewer.locator(".spike").bounding_box(), viewer.locator(".zone.lost").first.bounding_box()
    marker = viewer.locator(".marker").bounding_box()
    assert spike["y"] < overflow["y"] < spike["y"] + spike["height"]
    assert spike["x"] - 3 <= marker["x"] <= spike["x"] + spike["width"] + 3
    viewer.locator(".dot").first.click()
    expect(viewer.locator(".dot.selected")).not_to_have_attribute("data-node", node)
    viewer.locator(".overview").scroll_into_view_if_needed()
    marker_offset = marker["x"] + marker["width"] / 2 - viewer.locator(".overview").bounding_box()["x"]
    viewer.locator(".overview").click(position={"x": marker_offset, "y": 90})
    expect(viewer.locator(".dot.selected")).to_have_attribute("data-node", node)
    pick_view(viewer, "graph")


def from_a_backward_node_to_its_forward(viewer, module):
    search(viewer, f"linear backward {module}")
    expect(viewer.locator(".box.selected")).to_contain_text("linear backward")
    line = viewer.locator("aside .source .place").first.inner_text()
    viewer.get_by_text("Forward op").click()
    expect(viewer.get_by_role("button", name="Forward", exact=True)).to_have_attribute("aria-pressed", "true")
    expect(viewer.locator("aside h3")).to_contain_text(module)
    expect(viewer.locator(".box.selected b")).to_have_text("linear")
    expect(viewer.locator("aside .source .place").first).to_have_text(line)


def from_a_node_to_its_decomposition(viewer, words, op):
    search(viewer, words)
    viewer.get_by_text("Decompose →").click()
    settle(viewer)
    expect(viewer.locator(".dc-grid tbody").first).to_contain_text(op)
    pick_view(viewer, "graph")


FLAN_T5 = """
import transformers as tf
import ampexplore as ax
name = "google/flan-t5-small"
text = "translate English to German: The house is wonderful."
batch = tf.AutoTokenizer.from_pretrained(name)(text, text_target="Das Haus ist wunderbar.", return_tensors="pt")
run = ax.capture(tf.AutoModelForSeq2SeqLM.from_pretrained(name), (), batch, dtype="fp16", rules="cuda")
"""


def tasks_on_flan_t5(viewer):
    from_a_finding_to_its_node_line_and_spike(viewer, "linear", "DenseReluDense.wo", "self.wo(hidden_states)")
    from_a_backward_node_to_its_forward(viewer, "lm_head")
    from_a_node_to_its_decomposition(viewer, "tanh", "aten.tanh")

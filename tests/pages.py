"""Drives the viewer in Chromium."""

from contextlib import contextmanager

STAGES = ("eager", "dynamo", "aot_forward", "aot_backward", "aot_inference")


@contextmanager
def visit(browser, url, origin=None, width=1400):
    """Fails on an error in the page, and on a request for anything but the page or its own server."""
    page = browser.new_page(viewport={"width": width, "height": 1000})
    trouble = []

    def gate(route):
        if route.request.url.startswith(origin or url):
            route.continue_()
        else:
            trouble.append(route.request.url)
            route.abort()

    page.route("**/*", gate)
    page.on("pageerror", lambda error: trouble.append(error.stack))
    if origin is None:  # JupyterLab logs errors of its own.
        page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    try:
        page.goto(url)
        yield page
        assert trouble == []
    finally:
        page.close()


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

"""A real JupyterLab on a loopback port, with private settings."""

import json
import os
import secrets
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager

import nbformat
from pages import visit

KERNEL_IS_READY = """() => {
  const kernel = window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel;
  return kernel?.status === "idle" && kernel.connectionStatus === "connected";
}"""


@contextmanager
def jupyterlab(folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    origin, token = f"http://127.0.0.1:{port}", secrets.token_hex(16)
    names = "JUPYTER_CONFIG_DIR JUPYTER_DATA_DIR JUPYTER_RUNTIME_DIR JUPYTERLAB_SETTINGS_DIR JUPYTERLAB_WORKSPACES_DIR"
    private = {name: str(folder / f".{name}") for name in (*names.split(), "IPYTHONDIR")}
    # Its question about news would lie over the page.
    settings = folder / ".JUPYTERLAB_SETTINGS_DIR" / "@jupyterlab" / "apputils-extension"
    settings.mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    arguments = [
        *(
            sys.executable,
            "-m",
            "jupyterlab",
            "--no-browser",
            "--allow-root",
            "--ip=127.0.0.1",
            f"--port={port}",
        ),
        *(
            f"--IdentityProvider.token={token}",
            "--LabApp.expose_app_in_browser=True",
            "--LabApp.news_url=None",
        ),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    with open(folder / ".server.log", "w") as log:
        server = subprocess.Popen(arguments, cwd=folder, env=os.environ | private, stdout=log, stderr=log)
    try:
        _wait_for(f"{origin}/api/status?token={token}", folder)
        yield origin, token
    finally:
        server.terminate()
        server.wait(30)


def _wait_for(url, folder):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(240):
        try:
            return json.load(direct.open(url, timeout=5))
        except OSError:
            time.sleep(0.25)
    raise TimeoutError((folder / ".server.log").read_text())


@contextmanager
def running_notebook(browser, folder, *cells, **options):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, folder / "test.ipynb")
    with (
        jupyterlab(folder) as (origin, token),
        visit(browser, f"{origin}/lab/tree/test.ipynb?token={token}", origin, **options) as page,
    ):
        # Cells appear before the kernel exists.
        page.wait_for_function(KERNEL_IS_READY, timeout=120_000)
        page.evaluate("() => { window.jupyterapp.commands.execute('notebook:run-all-cells'); }")
        yield page


def command(page, name, **arguments):
    page.evaluate(
        "async ([name, args]) => { await window.jupyterapp.commands.execute(name, args); }", [name, arguments]
    )


def start_cell(page, source):
    """Put this in the notebook's last cell and run it, without waiting for its end."""
    script = """(source) => {
      const notebook = window.jupyterapp.shell.currentWidget.content;
      notebook.activeCellIndex = notebook.widgets.length - 1;
      notebook.activeCell.model.sharedModel.setSource(source);
      notebook.activeCell.model.clearExecution();
      window.jupyterapp.commands.execute("notebook:run-cell");
    }"""
    page.evaluate(script, source)


def reopen_with_a_new_kernel(page):
    command(page, "docmanager:save")
    page.evaluate("() => window.jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    page.reload()
    page.wait_for_function(KERNEL_IS_READY, timeout=120_000)


def until(page, expression, wanted):
    """A click reaches Python a moment later."""
    for _ in range(300):
        if (found := evaluate(page, expression)) == wanted:
            return
        page.wait_for_timeout(100)
    assert found == wanted


def evaluate(page, expression):
    """The repr of a Python expression in the notebook's kernel."""
    script = """async (expression) => {
      const kernel = window.jupyterapp.shell.currentWidget.sessionContext.session.kernel;
      const reply = await kernel.requestExecute({ code: "", user_expressions: { it: expression } }).done;
      return reply.content.user_expressions.it.data["text/plain"];
    }"""
    return page.evaluate(script, expression)

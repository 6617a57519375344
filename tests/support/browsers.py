"""JupyterLab on loopback, in the Chromium on PATH."""

import contextlib
import itertools
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat

_QUIET_CHROMIUM = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "apputils-extension/themes": {"adaptive-theme": True},  # follows the browser's colour scheme
    "notebook-extension/tracker": {"windowingMode": "none"},
}


def chromium():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


class Lab:
    def __init__(self, folder, address, token, browser):
        self.folder, self.browser = folder, browser
        self._address, self._token = address, token
        self._numbers = itertools.count(1)

    def notebook(self, *cells, **looks):
        """A new notebook of these code cells, open and with its kernel ready."""
        name = f"notebook{next(self._numbers)}.ipynb"
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        cells = [nbformat.v4.new_code_cell(source.strip()) for source in cells]
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), self.folder / name)
        return self.open(name, **looks)

    def open(self, name, theme="light", width=1200, height=900, scale=1):
        context = self.browser.new_context(
            color_scheme=theme,
            viewport={"width": width, "height": height},
            device_scale_factor=scale,
            permissions=["clipboard-read", "clipboard-write"],
        )
        context.set_default_timeout(90_000)
        notebook = Notebook(context.new_page(), self.folder / name)
        notebook.page.goto(f"{self._address}lab/workspaces/{secrets.token_hex(4)}/tree/{name}?token={self._token}")
        notebook.wait_for_kernel()
        notebook.command("application:toggle-left-area")
        return notebook


class Notebook:
    _CURRENT = "window.jupyterapp.shell.currentWidget"

    def __init__(self, page, path):
        self.page, self.path, self.errors = page, path, []
        page.on("pageerror", lambda error: self.errors.append(str(error)))

    def wait_for_kernel(self):
        kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
        self.page.wait_for_function(f"{kernel}?.connectionStatus === 'connected'")
        self.page.evaluate(f"{kernel}.info.then(() => null)")
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")

    def reload(self):
        self.page.reload()
        self.page.wait_for_function(f"{self._CURRENT.replace('.shell', '?.shell')}?.context?.isReady")
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")

    def type(self, index, source):
        """Replace a cell's text, or add a cell at the end."""
        self.page.evaluate(
            f"""([index, source]) => {{
                const notebook = {self._CURRENT}.model.sharedModel;
                (notebook.getCell(index) ?? notebook.addCell({{ cell_type: "code" }})).setSource(source);
            }}""",
            [index, source],
        )

    def restart(self):
        self.page.evaluate(f"{self._CURRENT}.sessionContext.restartKernel().then(() => null)")
        self.wait_for_kernel()

    def command(self, name):
        self.page.evaluate("name => window.jupyterapp.commands.execute(name).then(() => null)", name)

    def start(self, index):
        """Run a cell without waiting for it, and return its outputs' element."""
        self.page.evaluate(
            f"""index => {{
                {self._CURRENT}.content.activeCellIndex = index;
                window.running = window.jupyterapp.commands.execute("notebook:run-cell");
            }}""",
            index,
        )
        return self.output(index)

    def finish(self):
        late = "new Promise((_, fail) => setTimeout(() => fail(new Error('The cell did not end.')), 90000))"
        self.page.evaluate(f"Promise.race([window.running, {late}]).then(() => null)")

    def run(self, index):
        output = self.start(index)
        self.finish()
        return output

    def output(self, index):
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index).locator(".jp-OutputArea")

    def close(self):
        self.page.evaluate(f"{self._CURRENT}.sessionContext.shutdown()")
        self.page.context.close()


@contextlib.contextmanager
def jupyterlab(folder):
    from playwright.sync_api import sync_playwright

    folder = Path(folder)
    private, token = folder / ".jupyter", secrets.token_hex(16)
    for name, values in _SETTINGS.items():
        file = private / "settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    folders = {
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTER_DATA_DIR": "data",
        "JUPYTER_RUNTIME_DIR": "runtime",
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        "IPYTHONDIR": "ipython",
    }
    env = os.environ | {name: str(private / leaf) for name, leaf in folders.items()} | {"JUPYTER_TOKEN": token}
    options = ["--no-browser", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"]
    options += ["--LabApp.extension_manager=readonly", "--LanguageServerManager.autodetect=False"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.append("--allow-root")
    with open(private / "log", "w") as log:
        command = [sys.executable, "-m", "jupyterlab", *options]
        server = subprocess.Popen(command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        address = _address(server, private)
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=chromium(), args=_QUIET_CHROMIUM)
            yield Lab(folder, address, token, browser)
            browser.close()
    finally:
        server.terminate()
        try:
            server.wait(20)
        except subprocess.TimeoutExpired:
            server.kill()


def _address(server, private):
    deadline = time.monotonic() + 90
    while server.poll() is None and time.monotonic() < deadline:
        if "is running at" in (private / "log").read_text():
            return json.loads((private / "runtime" / f"jpserver-{server.pid}.json").read_text())["url"]
        time.sleep(0.1)
    raise AssertionError(f"JupyterLab did not start:\n{(private / 'log').read_text()}")

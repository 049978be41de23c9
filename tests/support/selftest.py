"""Helpers that write self-test bundles, serve them and open them in a browser."""

import contextlib
import json
import threading
from dataclasses import dataclass, replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
from playwright.sync_api import Browser, sync_playwright

from conformance.commands.selftest import plan_selftest, write_selftest
from conformance.gating.oracle import Oracle
from conformance.runtimes.browser_worker import _DRIVER_SWITCHES, _NO_BACKGROUND_WORK_SWITCHES
from tests.support.cli import SCRIPTS

_TIMEOUT_MILLISECONDS = 600_000


def write_bundle(session, directory, model, oracle, runtimes=None):
    """Write a self-test into `directory`, using the open `session`."""
    plan, files = plan_selftest(
        model, oracle, directory, replace(session.settings, runtimes=runtimes)
    )
    return write_selftest(session, plan, oracle, files, directory)


def get_saved_oracle(directory, **oracle_options):
    return Oracle(
        inputs=[directory / "inputs.npz"], expected=[directory / "expected.npz"], **oracle_options
    )


def save_oracle(directory, inputs, expected, **oracle_options):
    np.savez(directory / "inputs.npz", **inputs)
    np.savez(directory / "expected.npz", **expected)
    return get_saved_oracle(directory, **oracle_options)


class _QuietHandler(SimpleHTTPRequestHandler):
    """Serves files. `intercept(path)` may return an HTTP status or a body to send instead."""

    def __init__(self, *args, intercept, headers, **kwargs):
        self._intercept = intercept
        self._extra_headers = headers
        super().__init__(*args, **kwargs)

    def do_GET(self):
        response = self._intercept(self.path) if self._intercept else None
        if response is None:
            super().do_GET()
        elif isinstance(response, int):
            self.send_error(response)
        else:
            self.send_response(200)
            self.send_header("Content-Type", self.guess_type(self.path))
            self.end_headers()
            self.wfile.write(response)

    def handle(self):
        # A test may close its page during a download.
        with contextlib.suppress(ConnectionError):
            super().handle()

    def end_headers(self):
        for name, value in self._extra_headers.items():
            self.send_header(name, value)
        super().end_headers()

    def log_message(self, *_):
        pass


@dataclass
class PageResult:
    verdict: str
    text: str
    report: dict | None

    @property
    def statuses(self):
        return {result["runtime"]: result["status"] for result in self.report["results"]}

    def get_result(self, runtime):
        return next(result for result in self.report["results"] if result["runtime"] == runtime)


@dataclass
class SelftestBrowser:
    browser: Browser

    @contextlib.contextmanager
    def open_page(self, directory, *scripts, intercept=None, headers=None):
        """Serve `directory` statically, and yield a new page and the directory's URL."""
        handler = partial(
            _QuietHandler, directory=directory.parent, intercept=intercept, headers=headers or {}
        )
        with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            page = self.browser.new_page(viewport={"width": 360, "height": 740})
            page.set_default_timeout(_TIMEOUT_MILLISECONDS)
            try:
                for script in scripts:
                    page.add_init_script(path=SCRIPTS / script)
                yield page, f"http://127.0.0.1:{server.server_port}/{directory.name}/"
            finally:
                page.close()
                server.shutdown()

    def visit(self, directory, *scripts, from_disk=False, **host_options):
        with self.open_page(directory, *scripts, **host_options) as (page, url):
            page.goto((directory / "index.html").as_uri() if from_disk else url)
            verdict = page.locator("body[data-verdict]").get_attribute("data-verdict")
            report = None
            if page.locator("a[download]").count():
                with page.expect_download() as download:
                    page.click("a[download]")
                report = json.loads(Path(download.value.path()).read_text())
            assert page.evaluate("document.documentElement.scrollWidth") <= 360
            return PageResult(verdict, page.inner_text("body"), report)

    def choose_backend(
        self,
        directory,
        /,
        *scripts,
        after_tfjs=None,
        call_count=1,
        intercept=None,
        headers=None,
        **options,
    ):
        """Return the result of `chooseBackend` in an app that has loaded its own library."""
        with self.open_page(directory, *scripts, intercept=intercept, headers=headers) as (
            page,
            url,
        ):
            page.goto(f"{url}library/")
            fault_script = (SCRIPTS / after_tfjs).read_text() if after_tfjs else None
            app = (SCRIPTS / "selftest_app.js").read_text()
            return page.evaluate(
                app, {"options": options, "faultScript": fault_script, "callCount": call_count}
            )


@contextlib.contextmanager
def open_selftest_browser(session):
    with sync_playwright() as playwright:
        switches = [*_NO_BACKGROUND_WORK_SWITCHES, *_DRIVER_SWITCHES["swiftshader"]]
        executable = session.machine.ensure_browser_executable()
        yield SelftestBrowser(playwright.chromium.launch(executable_path=executable, args=switches))

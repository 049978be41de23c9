"""`--browser remote`, with a second browser at a phone's viewport size as the device."""

import contextlib
import re
import socket

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from conformance.runtimes.browser_worker import build_switches
from conformance.toolchains.installers.chromium import find_or_install_browser
from tests.support.cli import MODELS, SCRIPTS, wait_until
from tests.support.device import RemoteCommand
from tests.support.models import generate_floats, get_sample_arguments, write_square_model

REMOTE_WEBGL_OPTIONS = ["--browser", "remote", "--runtimes", "tfjs-webgl"]
USER_AGENT = "Phone <img src=x onerror=alert(1)>"
PAGE_TIMEOUT_MS = 180_000


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        switches = build_switches("swiftshader")
        yield playwright.chromium.launch(
            executable_path=find_or_install_browser(print), args=switches
        )


@pytest.fixture
def open_device(browser):
    """A function that opens a URL on a new device and returns its page."""
    with contextlib.ExitStack() as stack:

        def open_page(url):
            viewport = {"width": 360, "height": 640}
            page = browser.new_page(
                viewport=viewport, user_agent=USER_AGENT, ignore_https_errors=True
            )
            stack.callback(page.close)
            page.set_default_timeout(PAGE_TIMEOUT_MS)
            page.goto(url)
            return page

        yield open_page


@pytest.fixture
def start_command(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(*arguments):
            remote_command = RemoteCommand(tmp_path, *arguments)
            stack.callback(remote_command.end)
            return remote_command

        yield start


def prepare_square_gate(directory, *sizes):
    model = write_square_model(directory / "model", [-1])
    arguments = ["gate", model]
    for size in sizes:
        inputs = directory / f"x{size}.npz"
        expected = directory / f"y{size}.npz"
        x = generate_floats(size)
        np.savez(inputs, x=x)
        np.savez(expected, y=x * x)
        arguments += ["--inputs", inputs, "--expected", expected]
    return arguments


def wait_for_stall(page):
    page.wait_for_function("sessionStorage.hasStalled")


def expect_headline(page, text):
    expect(page.locator("h1")).to_have_text(text, timeout=PAGE_TIMEOUT_MS)


def test_https_gate_accepts_one_device_and_resumes_after_reload(
    start_command, open_device, tmp_path
):
    options = ["--listen", "127.0.0.1", "--init-script", SCRIPTS / "stalls_once.js"]
    gate = start_command(*prepare_square_gate(tmp_path, 2000), *REMOTE_WEBGL_OPTIONS, *options)
    assert gate.url.startswith("https://127.0.0.1:")
    page = open_device(gate.url)
    wait_for_stall(page)
    expect_headline(page, "Running")
    expect(open_device(gate.url).locator("#advice")).to_contain_text(
        "Another device", timeout=PAGE_TIMEOUT_MS
    )
    page.reload()
    expect_headline(page, "Passed")
    expect(page.locator("#counts")).to_contain_text(re.compile(r"0 failed, \d caveat"))
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    outcome = gate.outcome()
    assert outcome.code == 0, outcome.out
    assert "now on the network" in outcome.err
    result = outcome.get_result()
    runtime_info = outcome.report["environment"]["runtimes"]["tfjs-webgl@remote"]
    assert result["browser"] == "remote"
    assert result["driver"] == "swiftshader"
    assert result["gpu_calls"] > 0
    assert runtime_info["details"]["user_agent"] == USER_AGENT
    assert runtime_info["details"]["limits"]["MAX_TEXTURE_SIZE"] == 8192
    assert "<img src=x" not in (outcome.directory / "report.html").read_text()


@pytest.mark.parametrize("interruption", ["reload", "dropped-request"])
def test_start_restarts_after_interrupted_library_download(
    start_command, browser, tmp_path, interruption
):
    gate = start_command(
        *prepare_square_gate(tmp_path, 8), "--browser", "remote", "--runtimes", "tfjs-cpu"
    )
    with contextlib.closing(browser.new_page()) as page:
        page.set_default_timeout(PAGE_TIMEOUT_MS)
        routes = []
        page.route("**/tf*.js", lambda route: routes.append(route), times=1)
        page.goto(gate.url, wait_until="commit")
        wait_until(lambda: page.wait_for_timeout(20) or routes)
        if interruption == "reload":
            page.reload()
        else:
            routes[0].abort()
        page.wait_for_selector("body[data-verdict]")
    outcome = gate.outcome()
    assert outcome.code == 0, outcome.out


def test_incomplete_page_lists_results_that_did_not_run(start_command, browser, tmp_path):
    options = ["--browser", "remote", "--runtimes", "tfjs-cpu,tfjs-webgl"]
    gate = start_command(*prepare_square_gate(tmp_path, 8), *options)
    with contextlib.closing(browser.new_page()) as page:
        page.add_init_script(path=SCRIPTS / "no_webgl.js")
        page.goto(gate.url)
        expect_headline(page, "Incomplete")
        expect(page.locator("#not-run")).to_contain_text("on tfjs-webgl@remote: ")
        expect(page.locator("#counts")).to_contain_text("not run")


def test_closing_page_during_run_exits_3(start_command, open_device, tmp_path):
    options = ["--init-script", SCRIPTS / "stalls_once.js", "--timeout", 20]
    gate = start_command(
        *prepare_square_gate(tmp_path, 2000), *REMOTE_WEBGL_OPTIONS, "--profile", "webgl1", *options
    )
    assert gate.url.startswith("http://127.0.0.1:")
    page = open_device(gate.url)
    wait_for_stall(page)
    page.close()
    outcome = gate.outcome()
    assert outcome.code == 3, outcome.out
    assert [result["status"] for result in outcome.list_results()] == ["unavailable"] * 2
    assert "closed its page" in outcome.out


def test_lost_context_fails_only_current_result(start_command, open_device, tmp_path):
    options = ["--init-script", SCRIPTS / "sabotage.js"]
    gate = start_command(
        *prepare_square_gate(tmp_path, 2002, 2000), *REMOTE_WEBGL_OPTIONS, *options
    )
    page = open_device(gate.url)
    expect_headline(page, "Failed")
    expect(page.locator("#last")).to_contain_text("Last failure")
    lost_context_result, next_result = gate.outcome().list_results()
    assert lost_context_result["status"] == "error"
    assert lost_context_result["cause"] == "crashed"
    assert next_result["status"] == "pass"


def test_reload_does_not_hide_lost_context(start_command, open_device, tmp_path):
    options = ["--init-script", SCRIPTS / "loses_context_and_reloads.js"]
    gate = start_command(*prepare_square_gate(tmp_path, 2000), *REMOTE_WEBGL_OPTIONS, *options)
    expect_headline(open_device(gate.url), "Failed")
    assert gate.outcome().get_result()["cause"] == "crashed"


def test_listen_rejects_port_in_use(cli):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        outcome = cli(
            "gate", *get_sample_arguments("conv"), *REMOTE_WEBGL_OPTIONS, "--listen", address
        )
    outcome.assert_refused("--listen cannot use 127.0.0.1")


@pytest.mark.slow
def test_remote_sweep_finds_threshold_and_explain_locates_add(start_command, open_device):
    case_arguments = [
        f"{MODELS}/known_bugs.py::int_add",
        "--toolchain",
        "legacy",
        "--size",
        "n=1..512",
    ]
    sweep = start_command("sweep", *case_arguments, *REMOTE_WEBGL_OPTIONS)
    page = open_device(sweep.url)
    thresholds = [
        threshold
        for threshold in sweep.outcome().report["thresholds"]
        if "verdict" in threshold["changes"]
    ]
    assert [
        (threshold["browser"], threshold["below"], threshold["above"]) for threshold in thresholds
    ] == [("remote", 127, 128)]
    page.wait_for_selector("body[data-verdict]")

    explain = start_command("explain", "conformance-report/report.json")
    open_device(explain.url)
    (culprit,) = (
        culprit for result in explain.outcome().list_results() for culprit in result["culprits"]
    )
    assert "Add" in culprit["op"]
    assert culprit["blame"] == "tfjs-webgl@remote"
    assert culprit["confirmed"] is True

"""The worker that owns headless Chromium, with one tab per runtime. Page calls bypass it."""

import contextlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from playwright.sync_api import Browser, BrowserType, CDPSession, Error, sync_playwright

from conformance.errors import CrashedError, UnavailableError
from conformance.runtimes.bare_tab import DevToolsTab

_NO_BACKGROUND_WORK_SWITCHES = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
    # The first features use the network, and older Playwright releases leave some enabled. The
    # others give each window a spare renderer process and one for the address bar, which cost more
    # than the page itself.
    "--disable-features=AimEnabled,MediaRouter,NetworkTimeServiceQuerying,OptimizationHints,"
    "PreconnectToSearch,LensOverlay,HttpsUpgrades,PaintHolding,DestroyProfileOnBrowserClose,"
    "SpareRendererForSitePerProcess,"
    "InitialWebUI,WebUIOmniboxAimPopup,WebUIOmniboxFullPopup,WebUIOmniboxPopup,WebUIReloadButton",
]
_DRIVER_SWITCHES = {
    "swiftshader": [
        "--use-angle=swiftshader",
        "--enable-unsafe-swiftshader",
        "--enable-unsafe-webgpu",
        "--use-webgpu-adapter=swiftshader",
        # These features compile each shader twice to hide latency on a hardware GPU, which costs
        # 50% more CPU time.
        "--disable-angle-features=supportsGraphicsPipelineLibrary,warmUpPipelineCacheAtLink",
    ],
    "mesa": ["--use-angle=gl-egl", "--ignore-gpu-blocklist"],
    "hardware": ["--enable-gpu", "--ignore-gpu-blocklist", "--enable-unsafe-webgpu"],
}
if sys.platform == "linux":
    # tfjs reads a WebGPU tensor synchronously through a canvas, as it must for a shape or a loop
    # condition. Without Vulkan, that read returns zeros or loses the device, for any model.
    _DRIVER_SWITCHES["swiftshader"] += ["--enable-features=Vulkan", "--use-vulkan=swiftshader"]
    _DRIVER_SWITCHES["hardware"] += ["--enable-features=Vulkan", "--use-angle=vulkan"]
# Frames share compiled WebAssembly, so onnxruntime's startup code soon counts as hot, and V8 would
# spend a minute optimizing it. This budget delays tier-up until after the page is closed.
_DELAY_WASM_OPTIMIZATION = "--js-flags=--wasm-tiering-budget=1000000000"
_FEATURE_PREFIXES = ("--enable-features=", "--disable-features=")
# Chromium's socket path is 45 bytes longer than TMPDIR, and macOS limits it to 103 bytes.
_MAX_TMPDIR_LENGTH = 58
_MAX_CAUSE_LINES = 5

_browser: Browser
_cdp_session: CDPSession
_tabs: dict[str, DevToolsTab] = {}


def build_switches(driver: str, default_switches: Sequence[str] = ()) -> list[str]:
    """Return the Chromium switches for `driver`.

    Chromium honors only one --enable-features and one --disable-features switch, so each is merged
    with the corresponding list in Playwright's `default_switches`.
    """
    harness_switches = [
        *_NO_BACKGROUND_WORK_SWITCHES,
        _DELAY_WASM_OPTIMIZATION,
        *_DRIVER_SWITCHES[driver],
    ]
    switches = [switch for switch in harness_switches if not switch.startswith(_FEATURE_PREFIXES)]
    for prefix in _FEATURE_PREFIXES:
        feature_lists = [
            switch.removeprefix(prefix)
            for switch in (*default_switches, *harness_switches)
            if switch.startswith(prefix)
        ]
        if feature_lists:
            switches.append(prefix + ",".join(dict.fromkeys(",".join(feature_lists).split(","))))
    return switches


def _query_default_switches(chromium: BrowserType) -> list[str]:
    """Return Playwright's default switches, which it reveals only in a failed launch's error."""
    try:
        chromium.launch(executable_path=shutil.which("false", path=os.defpath) or os.devnull)
    except Error as error:
        return error.message.split()
    return []


def _launch_browser(executable: Path, driver: str) -> Browser:
    temp_directory = tempfile.gettempdir()
    environment = dict[str, str | float | bool](os.environ)
    if len(os.fsencode(temp_directory)) > _MAX_TMPDIR_LENGTH:
        environment["TMPDIR"] = os.curdir
    # The browser inherits the working directory of Playwright's driver.
    with contextlib.chdir(temp_directory if environment.get("TMPDIR") == os.curdir else os.curdir):
        chromium = sync_playwright().start().chromium
    switches = build_switches(driver, _query_default_switches(chromium))
    try:
        return chromium.launch(executable_path=executable, args=switches, env=environment)
    except Error as error:
        print(error)
        raise UnavailableError(
            f"{executable} did not start: {_extract_failure_cause(error.message)}\n"
            "CONFORMANCE_BROWSER can name another Chromium."
        ) from None


def _extract_failure_cause(log: str) -> str:
    """Return the browser's last output lines in Playwright's launch `log`, or its first line."""
    output_lines = list(dict.fromkeys(re.findall(r"\[pid=\d+\]\[(?:err|out)\] +(\S.*)", log)))
    # Prefer FATAL lines, because the crash handler's own errors follow the cause.
    relevant_lines = [line for line in output_lines if ":FATAL:" in line] or output_lines
    return "\n".join(relevant_lines[-_MAX_CAUSE_LINES:]) or log.splitlines()[0]


def start(executable: str, driver: str) -> dict[str, str]:
    global _browser, _cdp_session
    _browser = _launch_browser(Path(executable).absolute(), driver)
    _cdp_session = _browser.new_browser_cdp_session()
    return {"chromium": _browser.version}


def open_tab(label: str, url: str) -> None:
    _dispatch_events()
    _tabs[label] = DevToolsTab(_cdp_session, url, label)


def close_tab(label: str) -> None:
    _dispatch_events()
    _tabs.pop(label).close()


def has_crashed(label: str) -> bool:
    _dispatch_events()
    return _tabs[label].has_crashed


def _dispatch_events() -> None:
    """Deliver pending CDP events, which Playwright dispatches only during a call."""
    try:
        _cdp_session.send("Browser.getVersion")
    except Error:
        raise CrashedError("the browser died") from None


def run_reproducer(path: str) -> str | None:
    """Open the reproducer at `path` as a file:// URL, as a user would, and return its verdict."""
    page = _browser.new_page()
    try:
        page.on("console", lambda message: print(f"[reproducer] {message.text}"))
        page.goto(Path(path).as_uri(), timeout=0)
        return page.locator("body[data-verdict]").get_attribute("data-verdict", timeout=0)
    finally:
        page.close()

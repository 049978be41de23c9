"""Find or install Chromium."""

import os
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from conformance.errors import UnavailableError
from conformance.toolchains.installers import debian
from conformance.toolchains.installers.cache import Notify, ensure_cached_directory
from conformance.workers.processes import run_tool

_EXECUTABLE_NAMES = (
    *("chromium", "chromium-browser", "google-chrome", "google-chrome-stable", "chrome"),
    *(
        f"{directory}/{app}.app/Contents/MacOS/{app}"
        for directory in ("/Applications", "~/Applications")
        for app in ("Chromium", "Google Chrome")
    ),
)
_DOWNLOAD_TIMEOUT_SECONDS = 600
_NOT_FOUND_MESSAGE = (
    "no Chromium that runs here was found, and Playwright could not download one. Install it "
    "(on Debian: apt-get install chromium), or set CONFORMANCE_BROWSER to its path."
)


def find_or_install_browser(notify: Notify, *, use_apt: bool = False) -> Path:
    """Find Chromium: from CONFORMANCE_BROWSER, the system, Playwright or apt, in that order."""
    failure_reasons: list[str] = []
    if browser := get_executable_override("CONFORMANCE_BROWSER") or find_working_executable(
        _EXECUTABLE_NAMES, failure_reasons
    ):
        return browser
    try:
        return _install_with_playwright(notify)
    except UnavailableError as error:
        failure_reasons.append(str(error))
    if use_apt and debian.can_use_apt():
        debian.install_packages("Chromium", ["chromium"], notify)
        if browser := find_working_executable(_EXECUTABLE_NAMES, failure_reasons):
            return browser
    raise UnavailableError("\n".join(dict.fromkeys([_NOT_FOUND_MESSAGE, *failure_reasons])))


def find_working_executable(names: Iterable[str], failure_reasons: list[str]) -> Path | None:
    """Return the first of `names` for which `--version` succeeds, or None.

    Each failure is appended to `failure_reasons`. Ubuntu's browser packages are stubs, which fail
    if their snap is not installed.
    """
    # Unlike Path's, this expanduser does not raise for a user without a home.
    paths = (os.path.expanduser(name) for name in names)  # noqa: PTH111
    candidates = (
        shutil.which(path, path=directory) for path in paths for directory in os.get_exec_path()
    )
    for program in dict.fromkeys(filter(None, candidates)):
        try:
            run_tool([program, "--version"], f"run {program}", timeout=60)
        except UnavailableError as error:
            failure_reasons.append(str(error))
        else:
            return Path(program)
    return None


def get_executable_override(variable: str) -> Path | None:
    """Return the executable that the environment variable `variable` names, or None if unset."""
    configured_path = os.environ.get(variable)
    if not configured_path:
        return None
    if executable := shutil.which(os.path.expanduser(configured_path)):  # noqa: PTH111
        return Path(executable).absolute()
    raise UnavailableError(f"{variable} is {configured_path}, which is not an executable")


def _install_with_playwright(notify: Notify) -> Path:
    from importlib import metadata

    def build(directory: Path) -> None:
        if not (browser := _get_playwright_path()).exists():
            command = [sys.executable, "-m", "playwright", "install", "--no-shell", "chromium"]
            run_tool(command, "download Chromium", timeout=_DOWNLOAD_TIMEOUT_SECONDS)
        # The download excludes system libraries, without which even `--version` fails.
        run_tool([browser, "--version"], "run Chromium", timeout=60)
        (directory / "chromium").symlink_to(browser)

    recipe = [metadata.version("playwright")]
    directory = ensure_cached_directory(
        "chromium", recipe, build, required_file="chromium", notify=notify
    )
    return (directory / "chromium").resolve()


def _get_playwright_path() -> Path:
    # Use a subprocess, since Playwright cannot start inside a notebook's event loop.
    script = Path(__file__).with_name("playwright_path.py")
    return Path(run_tool([sys.executable, script], "start Playwright", timeout=60).strip())

"""Find a browser by name, and install Firefox, WebKit and their software GPU drivers."""

import ctypes.util
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from conformance.errors import UnavailableError
from conformance.results import DEFAULT_BROWSER
from conformance.toolchains.installers import chromium, debian
from conformance.toolchains.installers.cache import Notify


@dataclass(frozen=True)
class _PackagedBrowser:
    """A browser that comes from the system's packages."""

    title: str
    # The environment variable that overrides the executable.
    environment_variable: str
    # Appends the reason for each rejected executable to its list argument.
    find_executable: Callable[[list[str]], Path | None]
    packages: tuple[str, ...]
    has_webgpu: bool


def _find_firefox(failure_reasons: list[str]) -> Path | None:
    names = ("firefox-esr", "firefox", "/Applications/Firefox.app/Contents/MacOS/firefox")
    return chromium.find_working_executable(names, failure_reasons)


def _find_webkit(failure_reasons: list[str]) -> Path | None:
    patterns = (f"{directory}/webkit2gtk-4.*/MiniBrowser" for directory in ("lib/*", "lib*"))
    candidates = (path for pattern in patterns for path in sorted(Path("/usr").glob(pattern))[::-1])
    return next(candidates, None) if shutil.which("Xvfb") else None


_BROWSERS = {
    "firefox": _PackagedBrowser(
        "Firefox", "CONFORMANCE_FIREFOX", _find_firefox, ("firefox-esr",), True
    ),
    "webkit": _PackagedBrowser(
        "WebKitGTK with Xvfb",
        "CONFORMANCE_WEBKIT",
        _find_webkit,
        ("webkit2gtk-driver", "xvfb"),
        False,
    ),
}
_LAVAPIPE_PACKAGES = ("mesa-vulkan-drivers", "libvulkan1")


def find_browser(name: str, notify: Notify) -> Path:
    """Return the executable of the browser `name`. Only a missing Chromium is downloaded."""
    if name == DEFAULT_BROWSER:
        return chromium.find_or_install_browser(notify)
    browser = _BROWSERS[name]
    failure_reasons: list[str] = []
    if executable := chromium.get_executable_override(
        browser.environment_variable
    ) or browser.find_executable(failure_reasons):
        return executable
    message = (
        f"{browser.title} is not installed. On Debian, `conformance install --browser {name}` "
        f"installs it. {browser.environment_variable} can specify its executable."
    )
    raise UnavailableError("\n".join([message, *failure_reasons]))


def install_browser(name: str, notify: Notify) -> None:
    """Install the browser `name` and its software GPU drivers, if they are missing."""
    if name == DEFAULT_BROWSER:
        chromium.find_or_install_browser(notify, use_apt=True)
        return
    browser = _BROWSERS[name]
    if not (os.environ.get(browser.environment_variable) or browser.find_executable([])):
        debian.install_packages(browser.title, browser.packages, notify)
    find_browser(name, notify)
    # Without apt, skip the drivers: the browser still runs on the CPU or with the `hardware`
    # profile.
    if debian.can_use_apt():
        install_mesa(notify)
        if browser.has_webgpu and not (
            list_lavapipe_manifests() and ctypes.util.find_library("vulkan")
        ):
            debian.install_packages("Lavapipe", _LAVAPIPE_PACKAGES, notify)


def install_mesa(notify: Notify) -> None:
    """Install llvmpipe: the WebGL driver of the `mesa` profile, of Firefox and of WebKit."""
    if not all(map(ctypes.util.find_library, ("EGL_mesa", "EGL", "GLESv2"))):
        debian.install_packages("Mesa", debian.MESA_PACKAGES, notify)


def list_lavapipe_manifests() -> list[Path]:
    """Return the Vulkan ICD manifests of lavapipe, Mesa's software driver."""
    return sorted(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"))

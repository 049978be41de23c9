import pytest

from conformance.errors import UnavailableError
from conformance.runtimes.page_server import PageServer
from conformance.toolchains.installers import browsers
from conformance.toolchains.installers.chromium import find_or_install_browser
from tests.support.models import get_sample_arguments

SNAP_STUB = "echo Command $0 requires the snap to be installed. >&2; exit 1"


def write_executable(path, script=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def test_browser_variable_takes_precedence_over_path(tmp_path, monkeypatch):
    on_path = write_executable(tmp_path / "chromium")
    configured = write_executable(tmp_path / "mine")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CONFORMANCE_BROWSER", raising=False)
    assert find_or_install_browser(print) == on_path
    monkeypatch.setenv("CONFORMANCE_BROWSER", str(configured))
    assert find_or_install_browser(print) == configured


@pytest.mark.parametrize(
    ("browser", "stub", "working"),
    [
        ("chromium", "first/chromium-browser", "first/google-chrome"),
        ("chromium", "first/chromium", "second/chromium"),
        ("chromium", "first/chrome", "Applications/Google Chrome.app/Contents/MacOS/Google Chrome"),
        ("firefox", "first/firefox", "second/firefox"),
    ],
)
def test_discovery_skips_snap_stub(tmp_path, monkeypatch, browser, stub, working):
    write_executable(tmp_path / stub, SNAP_STUB)
    write_executable(tmp_path / working)
    monkeypatch.setenv("PATH", f"{tmp_path}/first:{tmp_path}/second")
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("CONFORMANCE_BROWSER", "CONFORMANCE_FIREFOX"):
        monkeypatch.delenv(name, raising=False)
    assert browsers.find_browser(browser, print) == tmp_path / working


def test_browser_start_failure_includes_stderr(cli, tmp_path):
    variables = {"CONFORMANCE_BROWSER": write_executable(tmp_path / "stub", SNAP_STUB)}
    outcome = cli("gate", *get_sample_arguments("conv"), "--runtimes", "tfjs-cpu", env=variables)
    assert outcome.code == 3
    assert "requires the snap" in outcome.get_result()["message"]


def test_chromium_starts_with_long_tmpdir_and_merged_feature_flags(cli, tmp_path):
    long_tmpdir = tmp_path / ("t" * 110)
    long_tmpdir.mkdir()
    spy = write_executable(
        tmp_path / "spy", f'echo "$@" >"$0.txt"; exec "{find_or_install_browser(print)}" "$@"'
    )
    variables = {"TMPDIR": long_tmpdir, "CONFORMANCE_BROWSER": "./spy"}
    outcome = cli("gate", *get_sample_arguments("conv"), "--runtimes", "tfjs-webgl", env=variables)
    assert outcome.code == 0
    assert list(long_tmpdir.iterdir()) == []
    switches = spy.with_suffix(".txt").read_text().split()
    for prefix, harness_feature in (
        ("--enable-features=", "Vulkan"),
        ("--disable-features=", "InitialWebUI"),
    ):
        feature_lists = (
            value.removeprefix(prefix) for value in switches if value.startswith(prefix)
        )
        playwright_features, effective_features = (set(value.split(",")) for value in feature_lists)
        assert effective_features >= playwright_features | {harness_feature}


def test_invalid_browser_variable_raises_unavailable(monkeypatch):
    monkeypatch.setenv("CONFORMANCE_BROWSER", "/no/such/browser")
    with pytest.raises(UnavailableError, match="/no/such/browser"):
        find_or_install_browser(print)


def test_failed_browser_download_suggests_install_command(tmp_path, monkeypatch):
    monkeypatch.delenv("CONFORMANCE_BROWSER", raising=False)
    for name in ("PATH", "CONFORMANCE_CACHE", "PLAYWRIGHT_BROWSERS_PATH"):
        monkeypatch.setenv(name, str(tmp_path))
    write_executable(tmp_path / "chromium-browser", SNAP_STUB)
    with PageServer() as empty_server:
        monkeypatch.setenv(
            "PLAYWRIGHT_DOWNLOAD_HOST", f"http://127.0.0.1:{empty_server.server_port}"
        )
        with pytest.raises(UnavailableError, match="apt-get install chromium") as caught:
            find_or_install_browser(print)
        empty_server.shutdown()
    assert "chromium-browser requires the snap" in str(caught.value)
    assert "could not download Chromium" in str(caught.value)

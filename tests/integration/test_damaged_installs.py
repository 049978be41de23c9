"""A damaged install is rebuilt, or the error gives its path and how to repair it."""

import contextlib
import shutil
import sys

import pytest

from conformance.errors import UnavailableError
from conformance.toolchains import toolchain as toolchains
from conformance.toolchains.installers import npm
from conformance.toolchains.installers.cache import ensure_cached_directory
from conformance.workers.pool import Pool
from tests.support.models import get_sample_arguments


def truncate_library(directory):
    (directory / "library.js").write_text("let")


def remove_library(directory):
    (directory / "library.js").unlink()


def corrupt_ready_marker(directory):
    (directory.parent / "ready").write_bytes(b"\xff\0")


@pytest.mark.parametrize("damage", [truncate_library, remove_library, corrupt_ready_marker])
def test_damaged_install_is_rebuilt(tmp_path, monkeypatch, damage):
    def build(directory):
        (directory / "main").touch()
        (directory / "library.js").write_text("let x;")

    def install():
        return ensure_cached_directory(
            "toy", [], build, required_file="main", notify=print, watched_patterns=["*.js"]
        )

    monkeypatch.setenv("CONFORMANCE_CACHE", str(tmp_path))
    first_install = install()
    assert install() == first_install
    damage(first_install)
    assert (install() / "library.js").read_text() == "let x;"


def test_library_load_failure_includes_repair_hint(cli, tmp_path):
    intact_install = npm.ensure_node_modules("tfjs", None, print).parent
    cache_entry = tmp_path / "cache" / intact_install.parent.name
    package = cache_entry / "build-1/node_modules/@tensorflow/tfjs"
    (package / "dist").mkdir(parents=True)
    shutil.copy(intact_install / "node_modules/@tensorflow/tfjs/package.json", package)
    for name in ("tf.node.js", "tf.es2017.min.js"):
        (package / "dist" / name).write_text("'cut")
    (cache_entry / "ready").write_text("build-1")
    (cache_entry / "lock").touch()
    options = ["--runtimes", "node-cpu,tfjs-cpu"]
    outcome = cli(
        "gate",
        *get_sample_arguments("conv"),
        *options,
        env={"CONFORMANCE_CACHE": cache_entry.parent},
    )
    assert outcome.code == 3
    repair_hint = f"If the install in {cache_entry} is damaged, remove that directory"
    assert len(outcome.list_results()) == 2
    for result in outcome.list_results():
        assert repair_hint in result["message"]


@pytest.mark.parametrize(
    "python",
    ["not a program", f'#!/bin/sh\ncase $1 in -u) exit 1;; esac\n{sys.executable} "$@"'],
    ids=["the interpreter", "a worker"],
)
def test_toolchain_start_failure_includes_repair_hint(tmp_path, monkeypatch, python):
    def build(directory):
        (directory / "python").write_text(python)
        (directory / "python").chmod(0o755)

    monkeypatch.setenv("CONFORMANCE_CACHE", str(tmp_path))
    directory = ensure_cached_directory(
        "toolchain", [], build, required_file="python", notify=print
    )
    monkeypatch.setattr(toolchains, "ensure_managed_python", lambda *_: directory / "python")

    def start_worker():
        toolchain = toolchains.open_toolchain("current", (), print)
        with contextlib.closing(Pool(None, jobs=1, timeout=60)) as pool:
            pool.get_or_create_worker(
                "toy", lambda: toolchain.build_launch_spec("os:getpid")
            ).start_and_get_info()

    with pytest.raises(UnavailableError, match=f"install in {directory.parent} is damaged, remove"):
        start_worker()

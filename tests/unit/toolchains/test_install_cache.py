import multiprocessing
import os
import signal
import time

import pytest

from conformance.errors import UnavailableError
from conformance.toolchains.installers.cache import ensure_cached_directory


@pytest.fixture(autouse=True)
def _isolated_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CONFORMANCE_CACHE", str(tmp_path / "cache"))


def get_cached_directory(build, recipe="a"):
    return ensure_cached_directory(
        "thing", [recipe], build, required_file="file", notify=lambda _: None
    )


def write_required_file(directory):
    (directory / "file").write_text("whole")


def run_in_processes(count, target):
    processes = [multiprocessing.get_context("fork").Process(target=target) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def test_cache_builds_once_for_concurrent_processes(tmp_path):
    def build(directory):
        with (tmp_path / "builds").open("a") as builds:
            builds.write("x")
        time.sleep(0.3)
        write_required_file(directory)

    assert run_in_processes(3, lambda: get_cached_directory(build)) == [0, 0, 0]
    assert (tmp_path / "builds").read_text() == "x"


def test_cache_rebuilds_after_killed_build():
    def kill_during_build(directory):
        (directory / "file").write_text("half")
        os.kill(os.getpid(), signal.SIGKILL)

    assert run_in_processes(1, lambda: get_cached_directory(kill_during_build)) == [-signal.SIGKILL]
    directory = get_cached_directory(write_required_file)
    assert (directory / "file").read_text() == "whole"
    assert list(directory.parent.glob("build-*")) == [directory]


def test_cache_rebuilds_when_required_file_is_missing():
    (get_cached_directory(write_required_file) / "file").unlink()
    assert (get_cached_directory(write_required_file) / "file").exists()


def test_cache_uses_one_directory_per_recipe():
    directory = get_cached_directory(write_required_file, "a")
    assert get_cached_directory(write_required_file, "a") == directory
    assert get_cached_directory(write_required_file, "b") != directory


def test_unwritable_cache_error_names_environment_variable(tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(UnavailableError, match="CONFORMANCE_CACHE"):
        get_cached_directory(write_required_file)

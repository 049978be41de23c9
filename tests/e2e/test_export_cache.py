"""The export cache is content-addressed, and never returns a stale or corrupt entry."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from conformance.storage.export_cache import ExportCache
from conformance.workers.capacity import compute_job_count
from tests.support.cli import create_isolated_export_cache, write_cases


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CONFORMANCE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CONFORMANCE_EXPORT_CACHE_MB", "1")
    return ExportCache()


@pytest.fixture
def make_directory(tmp_path_factory):
    def make(size=None):
        path = tmp_path_factory.mktemp("export")
        if size is not None:
            (path / "model.bin").write_bytes(bytes(size))
        return path

    return make


def test_fetch_returns_stored_value_and_files(cache, make_directory):
    cache.store("key", make_directory(10), {"outputs": ["y"]})
    destination = make_directory()
    assert cache.fetch("key", destination) == {"outputs": ["y"]}
    assert (destination / "model.bin").read_bytes() == bytes(10)
    assert cache.fetch("other", make_directory()) is None


@pytest.mark.parametrize("name", ["files/model.bin", "manifest.json"])
@pytest.mark.parametrize("text", [None, "[]", "0123456789"])
def test_corrupt_entry_is_miss_and_is_replaced(cache, make_directory, name, text):
    cache.store("key", make_directory(10), "value")
    corrupt_file = cache.directory / "key" / name
    if text is None:
        corrupt_file.unlink()
    else:
        corrupt_file.write_text(text)
    destination = make_directory()
    assert cache.fetch("key", destination) is None
    assert list(destination.iterdir()) == []
    cache.store("key", make_directory(10), "value")
    assert cache.fetch("key", make_directory()) == "value"


def test_full_cache_evicts_least_recently_used(cache, make_directory):
    for timestamp, key in enumerate(["used", "idle"]):
        cache.store(key, make_directory(400_000), key)
        os.utime(cache.directory / key, (timestamp, timestamp))
    cache.fetch("used", make_directory())
    cache.store("new", make_directory(400_000), "new")
    cache.store("huge", make_directory(2_000_000), "huge")
    assert {entry.name for entry in cache.list_entries()} == {"used", "new"}


def test_concurrent_access_returns_miss_or_correct_entry(cache, make_directory):
    def store_fetch_and_clear(job):
        key, source, destination = job
        job_cache = ExportCache()
        job_cache.store(key, source, key)
        value = job_cache.fetch(key, destination)
        job_cache.clear()
        return value is None or (
            value == key and (destination / "model.bin").stat().st_size == int(key)
        )

    jobs = [(str(size), make_directory(size), make_directory()) for size in [1000, 2000, 3000] * 20]
    with ThreadPoolExecutor(6) as executor:
        assert all(executor.map(store_fetch_and_clear, jobs))


def test_partial_entry_is_ignored_and_removed(cache, make_directory):
    partial_entry = cache.directory / ".abc"
    partial_entry.mkdir(parents=True)
    (partial_entry / "manifest.json").write_text("{}")
    os.utime(partial_entry, (0, 0))
    assert cache.list_entries() == []
    cache.store("key", make_directory(10), "value")
    assert not partial_entry.exists()


def test_cache_commands_count_and_clear_entries(cache, make_directory, cli):
    cache.store("key", make_directory(10), "value")
    user_file = cache.directory.with_name("notes.txt")
    user_file.write_text("the user's")
    assert "exports: 1," in cli("cache", "info").out
    assert cli("cache", "clear", "--all").code == 0
    assert cache.list_entries() == []
    assert user_file.exists()
    cli("cache", "info", env={"CONFORMANCE_EXPORT_CACHE_MB": "lots"}).assert_refused("lots")


def test_run_exports_only_changed_cases(cli, tmp_path):
    write_cases(
        tmp_path / "weighted.py",
        """
        @case
        def weighted():
            weights = np.load("weights.npy")
            return lambda x: jax.jit(lambda y: y * weights)(x), (floats(2000),)

        @case
        def steady():
            return jax.nn.relu, (floats(4),)
        """,
    )
    write_cases(
        tmp_path / "helped.py",
        """
        import helper

        @case
        def helped():
            return helper.fn, (floats(4),)
        """,
    )

    variables = create_isolated_export_cache(tmp_path / "cache")

    def run_and_count_exports(middle_weight, gain):
        np.save(tmp_path / "weights.npy", np.where(np.arange(2000) == 1000, middle_weight, 1.0))
        (tmp_path / "helper.py").write_text(f"def fn(x): return x * {gain}")
        options = ["--runtimes", "onnxruntime"]
        outcome = cli("run", "weighted.py", "helped.py", *options, env=variables)
        assert outcome.code == 0, outcome.out + outcome.err
        return outcome.report["environment"]["exports"]

    assert run_and_count_exports(1.0, "2") == {"made": 3, "cached": 0}
    assert run_and_count_exports(1.0, "2") == {"made": 0, "cached": 3}
    assert run_and_count_exports(1.5, "2.5") == {"made": 2, "cached": 1}


@pytest.mark.parametrize(
    ("cpu", "memory", "jobs"),
    [("max 100000", "max", 8), ("250000 100000", "max", 3), ("max 100000", str(4 << 30), 2)],
)
def test_default_job_count_respects_cgroup_limits(tmp_path, cpu, memory, jobs):
    (tmp_path / "cpu.max").write_text(cpu)
    (tmp_path / "memory.max").write_text(memory)
    assert compute_job_count(8, 64 << 30, tmp_path) == jobs
    assert compute_job_count(8, 1, tmp_path) == 1

"""A write that fails, is interrupted or is killed."""

import errno
import itertools
import json
import os
import resource
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from conformance.errors import UsageError
from conformance.io.output_directory import OutputDirectory
from tests.support.cli import COMMAND
from tests.support.directories import create_files, list_names, read_tree

OLD_FILES = {"model.json": "old", "shard.bin": "old", "stale/a.bin": "old"}
NEW_FILES = {"model.json": "new", "shard.bin": "new", "page/a.mjs": "new", "labels.txt": "new"}
KILL_SCRIPT = """
import itertools, json, os, pathlib, sys
from conformance.io.output_directory import OutputDirectory
replace, counter = os.replace, itertools.count()
def replace_or_kill(*paths):
    if next(counter) == int(sys.argv[2]):
        os.kill(os.getpid(), 9)
    replace(*paths)
os.replace = replace_or_kill
directory = OutputDirectory(pathlib.Path(sys.argv[1]))
directory.replace_outputs({"model": json.loads(sys.argv[3])}, ["model.json"])
"""
# Two removals and four installations.
RENAME_COUNT = 6


def write_model(path, files, *, force=False):
    OutputDirectory(path, force=force).replace_outputs({"model": files}, ["model.json"])


def limit_file_size(byte_count):
    hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, hard_limit))


@pytest.mark.parametrize("index", range(RENAME_COUNT))
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()])
def test_failed_rename_restores_old_contents(tmp_path, monkeypatch, index, error):
    write_model(tmp_path, OLD_FILES)
    create_files(tmp_path, ["labels.txt"])
    before = read_tree(tmp_path)
    replace = os.replace
    counter = itertools.count()

    def replace_or_fail(*paths):
        if next(counter) == index:
            raise error
        replace(*paths)

    monkeypatch.setattr(os, "replace", replace_or_fail)
    with pytest.raises((UsageError, KeyboardInterrupt)):
        write_model(tmp_path, NEW_FILES, force=True)
    assert read_tree(tmp_path) == before


def test_file_size_limit_preserves_old_contents(tmp_path):
    write_model(tmp_path, OLD_FILES)
    before = read_tree(tmp_path)
    files = json.dumps(NEW_FILES | {"shard.bin": "x" * 20_000})
    process = subprocess.run(
        [sys.executable, "-c", KILL_SCRIPT, tmp_path, "-1", files],
        preexec_fn=lambda: limit_file_size(10_000),
        capture_output=True,
        text=True,
    )
    assert f"cannot write into {tmp_path}: File too large" in process.stderr
    assert read_tree(tmp_path) == before


@pytest.mark.parametrize("index", range(RENAME_COUNT))
def test_killed_write_leaves_no_mixed_model_and_blocks_no_later_write(tmp_path, index):
    write_model(tmp_path, OLD_FILES)
    command = [sys.executable, "-c", KILL_SCRIPT, tmp_path, str(index), json.dumps(NEW_FILES)]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
    if (tmp_path / "model.json").exists():
        assert {name: (tmp_path / name).read_text() for name in OLD_FILES} == OLD_FILES
    write_model(tmp_path, NEW_FILES)
    assert list_names(tmp_path) == set(NEW_FILES)


@pytest.mark.parametrize("byte_count", [0, 10_000])
def test_passing_report_does_not_survive_a_failed_write(cli, tmp_path, byte_count):
    np.save(tmp_path / "y.npy", np.arange(20.0))
    arguments = ["compare", "y.npy", "y.npy"]
    report = cli(*arguments).directory / "report.json"
    process = subprocess.run(
        [COMMAND, *arguments],
        cwd=tmp_path,
        preexec_fn=lambda: limit_file_size(byte_count),
        capture_output=True,
    )
    assert process.returncode == 2
    assert not report.exists() or json.loads(report.read_text())["verdict"] == "incomplete"
    assert cli(*arguments).code == 0


@pytest.fixture
def small_filesystem(tmp_path):
    command = ["mount", "-t", "tmpfs", "-o", "size=64k", "none", tmp_path]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("cannot mount a tmpfs")
    yield tmp_path
    subprocess.run(["umount", tmp_path], check=True)


def test_full_disk_preserves_old_contents(small_filesystem):
    write_model(small_filesystem, OLD_FILES)
    before = read_tree(small_filesystem)
    with pytest.raises(UsageError, match="No space left"):
        write_model(small_filesystem, NEW_FILES | {"shard.bin": bytes(100_000)})
    assert read_tree(small_filesystem) == before

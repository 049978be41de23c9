"""Directories without a manifest are recognized by their contents."""

import shutil

import numpy as np
import pytest

from conformance.commands.compare import compare_files
from conformance.config.options import Settings
from conformance.errors import UsageError
from conformance.formats.models import read_model
from conformance.io.manifest import MANIFEST_NAME
from conformance.storage.directory_lock import invalidate_verdict
from conformance.storage.model_directory import ModelDirectory
from conformance.storage.report_layout import REPORT_FILE_NAMES
from tests.support.cli import DATA
from tests.support.directories import create_files, find_changed_files, list_names
from tests.support.models import generate_floats, write_square_model
from tests.support.selftest import save_oracle, write_bundle

FAILURE = "failures/conv_2x1-height6-57f11fe6"
ISSUE_DRAFT = "repro/conv_2x1-height6-node-wasm-b1452ee3-1.md"


@pytest.fixture
def report_directory(tmp_path):
    # copyfile drops the modification times of the checkout.
    source = DATA / "formats/1/folder"
    return shutil.copytree(source, tmp_path / "report", copy_function=shutil.copyfile)


@pytest.fixture
def export_directory(tmp_path):
    return shutil.copytree(DATA / "formats/export-1", tmp_path / "export")


def run_compare(output_directory):
    tensor = output_directory.parent / "y.npy"
    np.save(tensor, np.arange(20.0))
    invalidate_verdict("compare", output_directory, [], print)
    return compare_files(tensor, tensor, Settings(out=output_directory))


def write_export(path):
    model = read_model(DATA / "formats/manifest-1")
    ModelDirectory(path, force=False).write_model(model, print)


def test_released_report_is_replaced_and_other_files_remain(report_directory):
    foreign_files = create_files(report_directory, [f"{FAILURE}/notes.txt", ISSUE_DRAFT])
    expected_names = list_names(report_directory) | set(REPORT_FILE_NAMES)
    assert run_compare(report_directory)
    backup_names = {path.name for path in report_directory.glob("*.bak")}
    assert list_names(report_directory) - backup_names == expected_names
    assert find_changed_files(report_directory, foreign_files) == set()


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("summary.md", "\n### ", "\n### Approved\n### "),
        ("junit.xml", "</testsuites>", "<!-- Approved --></testsuites>"),
        ("report.html", "</html>", "<p>Approved</p></html>"),
    ],
)
def test_edited_rendering_is_foreign(report_directory, name, old, new):
    path = report_directory / name
    if not path.exists():
        run_compare(report_directory)
        (report_directory / MANIFEST_NAME).unlink()
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(UsageError, match=name):
        run_compare(report_directory)
    assert "Approved" in path.read_text()


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("summary.md", "\n### ", "\n### Approved\n\n- `model.onnx`\n\n### "),
        ("junit.xml", "</testcase>", "<system-out>Approved</system-out></testcase>"),
        ("report.html", "</style>", "/* Approved */</style>"),
    ],
)
def test_released_rendering_is_replaced_and_backed_up(tmp_path, name, old, new):
    report_directory = shutil.copytree(DATA / "formats/f1d9b9c/report", tmp_path / "report")
    path = report_directory / name
    path.write_text(path.read_text().replace(old, new))
    assert run_compare(report_directory)
    (backup,) = report_directory.glob(f"{name}.*.bak")
    assert "Approved" in backup.read_text()
    assert "Approved" not in path.read_text()


def test_current_report_is_recognized_without_its_manifest(tmp_path):
    run_compare(tmp_path / "report")
    (tmp_path / "report" / MANIFEST_NAME).unlink()
    assert run_compare(tmp_path / "report")


def test_released_export_is_replaced_and_other_files_remain(export_directory):
    shutil.copy(export_directory / "model.onnx", export_directory / "backup.onnx")
    foreign_files = create_files(export_directory, ["model.onnx.data"])
    write_export(export_directory)
    expected_names = list_names(DATA / "formats/manifest-1") | {"backup.onnx", "model.onnx.data"}
    assert list_names(export_directory) == expected_names
    assert find_changed_files(export_directory, foreign_files) == set()


@pytest.mark.parametrize("name", ["model.onnx", "inputs.npz", "noise.npz"])
def test_replaced_file_of_released_export_is_foreign(export_directory, name):
    shutil.copy(export_directory / "inputs.resized.npz", export_directory / name)
    with pytest.raises(UsageError, match=name):
        write_export(export_directory)


def test_selftest_is_recognized_without_its_manifest(session, tmp_path):
    selftest_directory = tmp_path / "site"
    oracle = save_oracle(tmp_path, {"x": generate_floats(8)}, {"y": generate_floats(8) ** 2})
    model = write_square_model(tmp_path / "web", (8,))
    write_bundle(session, selftest_directory, model, oracle, ["tfjs-wasm"])
    (selftest_directory / MANIFEST_NAME).unlink()
    write_bundle(session, selftest_directory, model, oracle, ["tfjs-cpu"])
    assert list(selftest_directory.rglob("*.wasm")) == []
    (selftest_directory / MANIFEST_NAME).unlink()
    (selftest_directory / "index.html").write_text("edited")
    with pytest.raises(UsageError, match=r"--force:\n  \S*index\.html$"):
        write_bundle(session, selftest_directory, model, oracle, ["tfjs-cpu"])

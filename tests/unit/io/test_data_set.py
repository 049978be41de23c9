"""Directories and globs of samples."""

import numpy as np
import pytest

from conformance.errors import UsageError
from conformance.io.data_set import expand_sample_paths, index_samples
from tests.support.directories import create_files


def expand_names(directory, pattern="", role="input"):
    files = expand_sample_paths(directory / pattern, role)
    return [file.relative_to(directory).as_posix() for file in files]


def test_directory_lists_tensor_files_in_natural_order(tmp_path):
    create_files(tmp_path, ["s10.npz", "s2.NPZ", "sub/s1.npy", "README.txt", "._s2.npz"])
    assert expand_names(tmp_path) == ["s2.NPZ", "s10.npz", "sub/s1.npy"]


def test_glob_selects_files(tmp_path):
    create_files(tmp_path, ["in_1.npz", "out_1.npz", "in_02.npz"])
    assert expand_names(tmp_path, "in_*.npz") == ["in_1.npz", "in_02.npz"]


def test_recursive_glob_lists_each_file_once(tmp_path):
    create_files(tmp_path, ["[v1]/a.npz", "[v1]/sub/b.npz"])
    assert expand_names(tmp_path, "[v1]/**") == ["[v1]/a.npz", "[v1]/sub/b.npz"]


def test_report_directory_is_not_a_sample(tmp_path):
    create_files(tmp_path, ["a.npz", "out/report.json", "out/report.html", "out/x/inputs.npz"])
    assert expand_names(tmp_path) == ["a.npz"]


def test_first_sample_hides_no_other(tmp_path):
    names = ["inputs.npz", "inputs_1.npz", "s0/inputs.npz", "samples/hard/inputs.npz"]
    create_files(tmp_path, [*names, "model/model.json", "other/inputs.npz", "other/noise.npz"])
    create_files(tmp_path, ["other/model.onnx"])
    assert expand_names(tmp_path) == names


@pytest.mark.parametrize(
    ("sample_names", "other_names"),
    [
        (["inputs.npz", "copy/inputs.npz"], ["noise.npz", "copy/noise.npz"]),
        (["inputs.npz", "inputs_2.npy", "inputs_hard.npz"], ["expected_hard.npz"]),
        (["a.npz", "hard/b.npz", "hard/report.json"], []),
    ],
)
def test_neighboring_file_hides_no_sample(tmp_path, sample_names, other_names):
    create_files(tmp_path, [*sample_names, *other_names])
    assert expand_names(tmp_path) == sample_names


def test_onnx_test_data_sets_are_listed_at_any_depth(tmp_path):
    names = ["extra/test_data_set_0", "test_data_set_0"]
    create_files(tmp_path, ["data.json", *(f"{name}/input_0.pb" for name in names)])
    assert expand_names(tmp_path) == [".", "extra"]


def test_symbolic_link_cycle_is_not_followed(tmp_path):
    create_files(tmp_path, ["sub/a.npz"])
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    assert expand_names(tmp_path) == ["sub/a.npz"]


def test_broken_symbolic_link_is_rejected(tmp_path):
    (tmp_path / "sample").symlink_to("absent")
    with pytest.raises(UsageError, match="sample is a broken symbolic link"):
        expand_names(tmp_path)


def test_existing_path_is_not_a_glob(tmp_path):
    create_files(tmp_path, ["[a].npz", "a.npz"])
    assert expand_names(tmp_path, "[a].npz") == ["[a].npz"]


def test_export_directory_lists_only_its_samples(tmp_path):
    names = ["inputs.npz", "expected.npz", "noise.npz"]
    create_files(tmp_path, ["model.json", *names, *(f"samples/0/{name}" for name in names)])
    assert expand_names(tmp_path, role="output") == ["expected.npz", "samples/0/expected.npz"]


def test_later_samples_are_read_on_access(tmp_path):
    files = [tmp_path / f"{index}.npz" for index in range(4)]
    for file in files:
        np.savez(file, x=0)
    _, samples = index_samples(files, "input")
    np.savez(files[3], x=1)
    assert [int(sample.tensors["x"]) for sample in samples] == [0, 0, 0, 1]

"""Pairing files of inputs with files of expected outputs."""

from pathlib import Path

import pytest

from conformance.errors import UsageError
from conformance.gating.oracle import Oracle, list_sample_files
from conformance.io.pairing import check_sample_counts, pair_files
from tests.support.directories import create_files


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ("x/1.npz x/2.npz", "y/1.npy y/2.npy"),
        ("in_1.npz in_2.npz", "out_01.npz out_02.npz"),
        ("cat_in.npz dog_in.npz", "cat_out.npz dog_out.npz"),
        ("a/cat.npz a/cat_big.npz a/dog.npz", "b/cat_out.npz b/cat_big_out.npz b/dog_out.npz"),
        ("a/cat.npz a/cat_big.npz", "b/cat_fp32.npz b/cat_big_fp32.npz"),
        ("a/t_-1.npz a/t_1.npz", "b/t_-1.npz b/t_1.npz"),
        ("inputs.npz inputs.resized.npz", "expected.npz expected.resized.npz"),
        ("inputs.npz samples/0/inputs.npz", "expected.npz samples/0/expected.npz"),
    ],
)
def test_corresponding_names_are_paired(inputs, expected):
    input_files, expected_files = (list(map(Path, names.split())) for names in (inputs, expected))
    assert pair_files(input_files, expected_files[::-1]) == expected_files


@pytest.mark.parametrize(
    ("inputs", "expected", "message"),
    [
        ("x/1.npz x/2.npz x/3.npz", "y/1.npz y/3.npz y/4.npz", "x/2.npz has no counterpart"),
        ("x/a.npz x/b.npz", "y/a.npz y/b.npz y/c.npz", "y/c.npz has no counterpart in --inputs"),
        (
            "cat/1.npz dog/0.npz dog/1.npz",
            "y/cat/0.npz y/cat/1.npz y/dog/0.npz",
            "dog/1.npz has no",
        ),
        ("x/1.npz x/2.npz", "y/1_fp32.npz y/3_fp32.npz", "x/2.npz has no counterpart"),
        ("x/cat_1.npz x/cat_2.npz", "y/cat_1.npz y/dog_1.npz", "x/cat_2.npz has no counterpart"),
        ("x/a.npz x/b.npz", "y/1.npz y/2.npz", "x/a.npz has no counterpart"),
        ("1.npz 2.npz", "1.npz 2.npz", "the same files"),
    ],
)
def test_unpaired_file_is_rejected(inputs, expected, message):
    paths = (list(map(Path, names.split())) for names in (inputs, expected))
    with pytest.raises(UsageError, match=message):
        pair_files(*paths)


def test_repeated_options_are_paired_by_name(tmp_path):
    create_files(tmp_path, ["a/1.npz", "b/1.npz", "c/1.npz", "c/2.npz", "d/1.npz", "d/3.npz"])
    inputs, expected = ([tmp_path / name for name in names] for names in ("ac", "bd"))
    with pytest.raises(UsageError, match=r"2\.npz has no counterpart"):
        list_sample_files(Oracle(inputs=inputs, expected=expected), is_paired=True)


def test_samples_are_not_paired_across_files():
    with pytest.raises(UsageError, match="a has 2 samples, but c has 1"):
        check_sample_counts(list(map(Path, "aab")), list(map(Path, "cdd")))

"""Pairing a data set's files of inputs with its files of expected outputs, by name."""

import os
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from pathlib import Path

from conformance.errors import UsageError

_ROLE_WORDS = ("inputs", "expected")


def pair_files(input_files: list[Path], expected_files: list[Path]) -> list[Path]:
    """Return `expected_files` in the order of `input_files`. One file may hold all of a role."""
    if len(input_files) < 2 or len(expected_files) < 2:
        return expected_files
    if input_files == expected_files and not input_files[0].is_dir():
        raise UsageError(
            "--inputs and --expected name the same files. Use two directories, or two globs."
        )
    candidates = (
        (list_keys(input_files), list_keys(expected_files))
        for list_keys in (_list_relative_stems, _list_varying_tokens)
    )
    input_keys, expected_keys = max(candidates, key=lambda keys: len({*keys[0]} & {*keys[1]}))
    inputs_by_key = _index_by_key(input_keys, input_files)
    expected_by_key = _index_by_key(expected_keys, expected_files)
    if unpaired_keys := inputs_by_key.keys() ^ expected_by_key.keys():
        file = min((inputs_by_key | expected_by_key)[key] for key in unpaired_keys)
        other_option = "--expected" if file in input_files else "--inputs"
        raise UsageError(f"{file} has no counterpart in {other_option}")
    return [expected_by_key[key] for key in input_keys]


def check_sample_counts(input_paths: Sequence[Path], expected_paths: Sequence[Path]) -> None:
    """Check that paired files hold equally many samples. The arguments have each sample's file."""
    input_counts = Counter(input_paths)
    expected_counts = Counter(expected_paths)
    if len(input_counts) != len(expected_counts):
        return
    for input_file, expected_file in zip(input_counts, expected_counts, strict=True):
        if input_counts[input_file] != expected_counts[expected_file]:
            raise UsageError(
                f"{input_file} has {input_counts[input_file]} samples, but {expected_file} has "
                f"{expected_counts[expected_file]}"
            )


def _list_relative_stems(files: Sequence[Path]) -> list[Hashable]:
    root = os.path.commonpath([file.absolute() for file in files])
    return [file.absolute().with_suffix("").relative_to(root) for file in files]


def _list_varying_tokens(files: Sequence[Path]) -> list[Hashable]:
    """Return the words and numbers of each path, except the ends and the words that all have."""
    token_lists = [
        [
            token.lstrip("0") or "0"
            for token in re.findall(r"[0-9]+|[^\W\d_]+", str(file.with_suffix("")))
            if token not in _ROLE_WORDS
        ]
        for file in files
    ]
    # Remove the common prefix and then, on the reversed lists, the common suffix.
    for _ in range(2):
        prefix_length = len(os.path.commonprefix(token_lists))  # noqa: RUF071
        token_lists = [tokens[prefix_length:][::-1] for tokens in token_lists]
    common_words = {
        token for token in set.intersection(*map(set, token_lists)) if not token.isdigit()
    }
    return [tuple(token for token in tokens if token not in common_words) for tokens in token_lists]


def _index_by_key(keys: Sequence[Hashable], files: Sequence[Path]) -> dict[Hashable, Path]:
    files_by_key: dict[Hashable, Path] = {}
    for key, file in zip(keys, files, strict=True):
        if key in files_by_key:
            raise UsageError(
                f"the names of {files_by_key[key]} and {file} are too similar to pair them"
            )
        files_by_key[key] = file
    return files_by_key

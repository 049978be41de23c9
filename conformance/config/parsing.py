"""Parsers for option values."""

import contextlib
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

from conformance.errors import UsageError

_MAX_CASE_SIZE_COUNT = 10_000
_MAX_SIZE_COUNT = 10_000_000


def parse_pairs(
    option: str,
    syntax: str,
    values: Iterable[str] | None,
    split: Callable[[str, str], Sequence[str]] = str.rpartition,
) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for value in values or ():
        name, _, text = (part.strip() for part in split(value, "="))
        if not name or not text:
            raise UsageError(f"{option} takes {syntax}, not {value!r}")
        if pairs.setdefault(name, text) != text:
            raise UsageError(f"{option} gives {name} twice, as {pairs[name]} and as {text}")
    return pairs


def parse_list(values: Any) -> list[str]:
    """Return one name or path, or several, as a list of strings."""
    return [
        os.fspath(value)
        for value in ([values] if isinstance(values, str | os.PathLike) else values)
    ]


def parse_names(values: str | Iterable[str]) -> list[str]:
    """Return one name or several as a list. Each value may be a comma-separated list."""
    names = (name.strip() for value in parse_list(values) for name in value.split(","))
    return list(filter(None, names))


def parse_shard(shard: str | tuple[int, int]) -> tuple[int, int]:
    if not isinstance(shard, str):
        return shard
    parts = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", shard)
    if not parts:
        raise UsageError(f"--shard takes I/N, as in 1/4, not {shard!r}")
    return int(parts[1]), int(parts[2])


def parse_address(text: str) -> tuple[str, int]:
    """Return the host and port in `HOST[:PORT]`. Port 0 means any free port."""
    if re.fullmatch(r"([\w.-]+|\[[\da-f:.]+\])(:\d+)?", text, re.A | re.I):
        with contextlib.suppress(ValueError):
            parts = urlsplit(f"//{text}")
            return str(parts.hostname), parts.port or 0
    raise UsageError(f"--listen takes HOST[:PORT], as in 0.0.0.0:8443 or [::1], not {text!r}")


def parse_flags(values: Iterable[str] | Mapping[str, Any]) -> Mapping[str, bool | int | float]:
    if isinstance(values, Mapping):
        return values
    flags: dict[str, bool | int | float] = {}
    for name, text in parse_pairs("--flag", "NAME=VALUE", values).items():
        if text.lower() in ("true", "false"):
            flags[name] = text.lower() == "true"
        elif (number := _parse_number(text)) is not None:
            flags[name] = number
        else:
            # Any other string would be truthy in JavaScript.
            raise UsageError(f"--flag {name} must be true, false or a number, not {text!r}")
    return flags


def parse_sizes(values: Iterable[str] | None) -> dict[str, Sequence[int]]:
    """Parse `n=1..4096`, `n=159,160` and `n=8..512:8`, or a combination of them."""
    sizes: dict[str, Sequence[int]] = {}
    for axis, text in parse_pairs("--size", "NAME=SIZES, as in n=1..512", values).items():
        size_ranges = [_parse_size_range(axis, part.strip()) for part in text.split(",")]
        if len(size_ranges) > 1 and sum(map(len, size_ranges)) > _MAX_SIZE_COUNT:
            raise UsageError(f"--size {axis} lists over {_MAX_SIZE_COUNT:,} sizes; give one range")
        sizes[axis] = (
            size_ranges[0]
            if len(size_ranges) == 1
            else list(dict.fromkeys(n for r in size_ranges for n in r))
        )
    return sizes


def parse_case_sizes(values: Iterable[str] | None) -> dict[str, list[int]]:
    """Parse sizes that will all be run, and limit the number of their combinations."""
    sizes = parse_sizes(values)
    if math.prod(map(len, sizes.values())) > _MAX_CASE_SIZE_COUNT:
        raise UsageError(
            f"--size lists over {_MAX_CASE_SIZE_COUNT:,} sizes. `sweep` searches a range."
        )
    return {axis: list(axis_sizes) for axis, axis_sizes in sizes.items()}


def parse_shapes(
    values: Iterable[str] | None, axes: Iterable[str] = ()
) -> dict[str, list[int | str]]:
    """Parse shapes such as `x=1,7`, in which a dimension may be one of a sweep's `axes`."""
    shapes: dict[str, list[int | str]] = {}
    for name, text in parse_pairs("--shape", "INPUT=SIZES, as in x=1,7", values).items():
        parts = [part.strip() for part in text.strip("[]()").split(",") if part.strip()]
        invalid_parts = [
            part for part in parts if not re.fullmatch(r"\d{1,15}", part) and part not in axes
        ]
        if invalid_parts:
            raise UsageError(
                f"--shape {name}: {invalid_parts[0]!r} is neither a size nor an axis of a sweep"
            )
        shapes[name] = [part if part in axes else int(part) for part in parts]
    return shapes


def parse_ranges(values: Iterable[str] | None) -> dict[str, tuple[float, float]]:
    ranges = {}
    for name, text in parse_pairs("--range", "INPUT=LO..HI", values).items():
        low, high = map(_parse_number, text.partition("..")[::2])
        if low is None or high is None or low > high:
            raise UsageError(f"--range {name} must be LO..HI, two numbers in order, not {text!r}")
        ranges[name] = (low, high)
    return ranges


def _parse_size_range(axis: str, text: str) -> range:
    match = re.fullmatch(r"(\d{1,15})(?:\.\.(\d{1,15})(?::(\d{1,15}))?)?", text)
    if not match:
        raise UsageError(f"--size {axis}={text}: write sizes as 160, 159,160, 1..512 or 8..512:8")
    first = int(match[1])
    last = int(match[2] or match[1])
    step = int(match[3] or 1)
    if first > last or step == 0:
        raise UsageError(f"--size {axis}={text} holds no size: the range must be ascending")
    return range(first, last + 1, step)


def _parse_number(text: str) -> int | float | None:
    try:
        return int(text)
    except ValueError:
        pass
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None

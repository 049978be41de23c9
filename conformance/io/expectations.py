"""Expectations files: the failures that are known, and why. docs/expectations.md has the format."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packaging.version import InvalidVersion

from conformance.errors import Status, UsageError
from conformance.io.access import read_text
from conformance.io.limits import MAX_TOML_BYTES
from conformance.results import BROWSERS, DEFAULT_BROWSER, FAILURE_STATUSES, KnownFailure, Result

if TYPE_CHECKING:
    from packaging.specifiers import SpecifierSet

FORMAT = 1
TABLE = "expected"
_REQUIRED_KEYS = ("case", "runtime", "status", "reason")
_OPTIONAL_STRING_KEYS = ("toolchain", "driver", "profile", "stage", "message", "link")
_RANGE_PATTERN = re.compile(r"(-?\d+)?\s*\.\.\s*(-?\d+)?")


@dataclass(frozen=True)
class Expectation:
    """One entry of an expectations file."""

    case: str
    runtimes: tuple[str, ...]
    status: Status
    reason: str
    sizes: Mapping[str, list[tuple[float, float]]] = field(default_factory=dict)
    versions: Mapping[str, "SpecifierSet"] = field(default_factory=dict)
    # None matches every browser.
    browsers: tuple[str, ...] | None = None
    toolchain: str | None = None
    driver: str | None = None
    profile: str | None = None
    stage: str | None = None
    message: str | None = None
    link: str | None = None

    def covers(self, result: Result) -> bool:
        """Return whether this entry's conditions select `result`.

        The status is ignored, except that an unavailable result must also be predicted.
        """
        # Releases that supported only one browser reported an unknown renderer as hardware.
        was_hardware = result.driver == "unknown" and result.browser in (None, DEFAULT_BROWSER)
        return (
            (result.status != "unavailable" or self.predicts(result))
            and get_case_key(result) == self.case
            and result.runtime in self.runtimes
            and self.toolchain in (None, result.toolchain)
            and (self.browsers is None or result.browser in self.browsers)
            and self.driver in (None, result.driver, was_hardware and "hardware")
            and self.profile in (None, result.profile or "default")
            and all(
                _is_in_ranges(result.sizes.get(axis), size_ranges)
                for axis, size_ranges in self.sizes.items()
            )
            and all(
                _matches_version(spec, result.versions.get(package))
                for package, spec in self.versions.items()
            )
        )

    def predicts(self, result: Result) -> bool:
        """Return whether `result` has this entry's status, stage and message."""
        return (
            self.status in (result.status, result.former_status)
            and self.stage in (None, result.stage)
            and (self.message or "") in result.message
        )

    @property
    def known_failure(self) -> KnownFailure | None:
        return None if self.status == "pass" else KnownFailure(self.status, self.reason, self.link)


def get_case_key(result: Result) -> str:
    """Return the `case` key for `result`. The gate's name wins, since gates may share a case."""
    return result.gate or result.case


def find_expectation(expectations: list[Expectation], result: Result) -> Expectation | None:
    """Return the last entry that covers `result`: a later entry overrides an earlier one."""
    return next((entry for entry in reversed(expectations) if entry.covers(result)), None)


def read_document(path: Path) -> Any:
    import tomlkit
    from tomlkit.exceptions import TOMLKitError

    try:
        return tomlkit.parse(read_text(path, max_bytes=MAX_TOML_BYTES))
    except (TOMLKitError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None


def read_expectations(path: Path) -> list[Expectation]:
    document = read_document(path).unwrap()
    if document.get("format", FORMAT) != FORMAT:
        raise UsageError(f"{path} has format {document['format']!r}; this release reads {FORMAT}")
    if unknown_keys := set(document) - {"format", TABLE}:
        raise UsageError(
            f"{path} has the unknown key {min(unknown_keys)!r}. Entries start with [[{TABLE}]]."
        )
    entries = document.get(TABLE, [])
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise UsageError(f"{path}: entries start with [[{TABLE}]], in double brackets")
    expectations = []
    for number, entry in enumerate(entries, 1):
        try:
            expectations.append(_parse_entry(entry))
        except ValueError as error:
            raise UsageError(f"{path}, entry {number}: {error}") from None
    return expectations


def _parse_entry(entry: dict[str, Any]) -> Expectation:
    # A misspelled key would silently make the entry match more results.
    known_keys = (*_REQUIRED_KEYS, "sizes", "versions", "browser", *_OPTIONAL_STRING_KEYS)
    if unknown_keys := set(entry) - set(known_keys):
        raise ValueError(f"unknown key {min(unknown_keys)!r}; the keys are {', '.join(known_keys)}")
    if missing := [key for key in _REQUIRED_KEYS if not entry.get(key)]:
        raise ValueError(f"{missing[0]} is missing")
    runtimes = _to_list(entry["runtime"])
    string_fields = {
        key: entry[key]
        for key in ("case", "status", "reason", *_OPTIONAL_STRING_KEYS)
        if key in entry
    }
    for key, value in [*string_fields.items(), *(("runtime", runtime) for runtime in runtimes)]:
        if not isinstance(value, str) or not value.strip():
            raise ValueError(f"{key} must be text, not {value!r}")
    if entry["status"] not in (*FAILURE_STATUSES, "pass"):
        raise ValueError(
            f"status must be {', '.join(FAILURE_STATUSES)} or pass, not {entry['status']!r}"
        )
    sizes = {
        axis: list(map(_parse_size_range, _to_list(value)))
        for axis, value in _get_table(entry, "sizes").items()
    }
    versions = {
        package: _parse_version_specifier(value)
        for package, value in _get_table(entry, "versions").items()
    }
    browsers = _parse_browsers(entry["browser"]) if "browser" in entry else None
    return Expectation(
        runtimes=tuple(runtimes), sizes=sizes, versions=versions, browsers=browsers, **string_fields
    )


def _parse_browsers(value: Any) -> tuple[str, ...]:
    names = _to_list(value)
    if not names or any(name not in BROWSERS for name in names):
        raise ValueError(f"browser must be one or more of {', '.join(BROWSERS)}, not {value!r}")
    return tuple(names)


def _to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _get_table(entry: dict[str, Any], key: str) -> dict[str, Any]:
    table = entry.get(key, {})
    if not isinstance(table, dict):
        raise ValueError(f"{key} must be a table, as in {key} = {{ name = ... }}")
    return table


def _parse_size_range(value: Any) -> tuple[float, float]:
    text = str(value).strip()
    if re.fullmatch(r"-?\d+", text):
        return int(text), int(text)
    if match := _RANGE_PATTERN.fullmatch(text):
        low, high = float(match[1] or "-inf"), float(match[2] or "inf")
        if low <= high:
            return low, high
    raise ValueError(f'{value!r} is not a size. Write 128, [127, 128], "128..256" or "128..".')


def _parse_version_specifier(value: Any) -> "SpecifierSet":
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    try:
        if isinstance(value, str) and value:
            return SpecifierSet(f"=={value}" if value[0].isdigit() else value)
    except InvalidSpecifier:
        pass
    raise ValueError(f'{value!r} is not a version. Write "0.10.2" or ">=0.4.22,<0.4.27".')


def _is_in_ranges(size: int | None, size_ranges: list[tuple[float, float]]) -> bool:
    return size is not None and any(low <= size <= high for low, high in size_ranges)


def _matches_version(specifier: "SpecifierSet", version: str | None) -> bool:
    try:
        return version is not None and specifier.contains(version, prereleases=True)
    except InvalidVersion:
        return False

"""Resolves the TARGET arguments of a command to cases."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from conformance.cases import CaseInfo
from conformance.config.options import Settings
from conformance.config.runtime_matrix import plan_configs
from conformance.errors import (
    MissingPackageError,
    StepError,
    UnavailableError,
    UsageError,
    build_unknown_name_error,
    check_names,
)
from conformance.formats.registry import list_profile_names
from conformance.io.access import check_file, read_bytes
from conformance.io.limits import MAX_TEXT_BYTES
from conformance.resources import MODELS_DIRECTORY
from conformance.results import Result
from conformance.runner.run_trial import build_not_started_result
from conformance.session.executor import CaseCall, CaseEvaluator
from conformance.toolchains.toolchain import Toolchain

# A directory may also contain training scripts, which importing would run.
_IMPORTS_CONFORMANCE = re.compile(rb"^\W*(from|import)\s+conformance\b", re.M)
_USES_CASE = re.compile(rb"^\s*@(\w+\.)*case\b", re.M)
_EXCLUDED_DIRECTORIES = {"node_modules", "site-packages", "__pycache__"}


class CaseFileError(UsageError):
    """A case file raised while it was imported, as it may on one release of JAX and not another."""


@dataclass(frozen=True)
class Target:
    """The case files that one TARGET resolves to, and the case name after `::`, if any."""

    text: str
    files: list[Path]
    name: str | None = None


def parse_targets(texts: Sequence[str | os.PathLike[str]]) -> list[Target]:
    return [_parse_target(os.fspath(text)) for text in texts or [MODELS_DIRECTORY]]


def _parse_target(text: str) -> Target:
    path_text, separator, name = text.partition("::")
    path = Path(path_text).expanduser()
    if separator and not name:
        raise UsageError(f"{text} names no case after the ::")
    if path.is_dir():
        files = list(_find_case_files(path.resolve()))
        if not files:
            raise UsageError(f"{path_text} holds no Python file with a @case")
        return Target(path_text, files, name or None)
    check_file(path)
    if path.suffix != ".py":
        raise UsageError(
            f"{path_text} is not a Python file. A converted model goes to `conformance gate`."
        )
    return Target(path_text, [path.resolve()], name or None)


def _find_case_files(directory: Path) -> Iterator[Path]:
    for path in sorted(directory.iterdir()):
        if path.name.startswith(".") or path.name in _EXCLUDED_DIRECTORIES:
            continue
        if path.is_dir() and not path.is_symlink() and not (path / "pyvenv.cfg").exists():
            yield from _find_case_files(path)
        elif path.suffix == ".py" and not path.is_dir() and declares_cases(path):
            yield path


def declares_cases(file: Path) -> bool:
    source = read_bytes(file, MAX_TEXT_BYTES)
    imports_case = _IMPORTS_CONFORMANCE.search(source) and re.search(rb"\bcase\b", source)
    return bool(imports_case or _USES_CASE.search(source))


def find_cases(
    evaluator: CaseEvaluator, toolchain: Toolchain, targets: Sequence[Target]
) -> list[CaseInfo]:
    unique_cases: dict[tuple[str, str], CaseInfo] = {}
    for target in targets:
        cases = [
            case for file in target.files for case in list_cases_in_file(evaluator, toolchain, file)
        ]
        if not cases:
            raise UsageError(
                f"{target.text} has no case. Put @case on a function that returns (fn, arguments)."
            )
        if target.name is not None:
            names = [case.name for case in cases]
            if target.name not in names:
                raise UsageError(
                    f"{target.text}: {build_unknown_name_error('case', target.name, names)}"
                )
            cases = [case for case in cases if case.name == target.name]
        for case in cases:
            # A case that one file imports from another runs once.
            unique_cases.setdefault((case.defined_in, case.name), case)
    return _disambiguate_names(list(unique_cases.values()))


def find_single_case(evaluator: CaseEvaluator, toolchain: Toolchain, target: Target) -> CaseInfo:
    cases = find_cases(evaluator, toolchain, [target])
    if len(cases) > 1:
        names = ", ".join(case.name for case in cases)
        raise UsageError(f"{target.text} has several cases ({names}). Name one, as in FILE::NAME.")
    return cases[0]


def list_cases_in_file(
    evaluator: CaseEvaluator, toolchain: Toolchain, file: Path
) -> list[CaseInfo]:
    function = "conformance.reference.loader:list_cases"
    try:
        entries = evaluator.evaluate(
            CaseCall(toolchain, function, {"file": str(file)}, "import", str(file))
        )
        cases = [CaseInfo(**entry) for entry in entries]
        for case in cases:
            check_names("profile", case.profiles, list_profile_names())
    except UnavailableError:
        raise
    except (StepError, UsageError) as error:
        message = f"cannot import {file} on {toolchain.name}: {error}"
        if not isinstance(error, MissingPackageError):
            raise CaseFileError(message) from None
        if toolchain.is_managed:
            message += ". --with REQUIREMENT adds a package to the toolchain."
        raise MissingPackageError(message) from None
    return cases


def _disambiguate_names(cases: list[CaseInfo]) -> list[CaseInfo]:
    """Return `cases`, with each duplicate name prefixed by its file's relative path."""
    counts = Counter(case.name for case in cases)

    def qualify_name(case: CaseInfo) -> CaseInfo:
        root = os.path.commonpath(
            [Path(other.file).parent for other in cases if other.name == case.name]
        )
        return replace(case, name=f"{Path(case.file).relative_to(root)}::{case.name}")

    return [qualify_name(case) if counts[case.name] > 1 else case for case in cases]


def is_bundled(case: CaseInfo) -> bool:
    return Path(case.file).is_relative_to(MODELS_DIRECTORY)


def build_unavailable_results(
    name: str, targets: Sequence[Target], settings: Settings, error: UnavailableError
) -> list[Result]:
    """Return the results for the unavailable toolchain `name`, using targets as case names."""
    return [
        build_not_started_result(target.name or target.text, config, name, error)
        for target in targets
        for config in plan_configs(settings)
    ]

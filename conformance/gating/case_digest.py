"""Detect whether a gate's case still computes the same function, wherever its weights come from.

Native code, as in h5py, safetensors and Orbax, opens files without triggering Python's audit hooks.
So `verify` builds the case again, and compares a digest of its jaxpr and constants.
"""

import json
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from conformance.cases import CaseInfo, Sizes, format_case_label
from conformance.config.options import Settings
from conformance.config.settings import get_single_toolchain
from conformance.errors import StepError, UsageError, get_first_line
from conformance.report.progress import SILENT
from conformance.results import Result
from conformance.session.executor import CaseCall
from conformance.session.session import Session
from conformance.session.targets import find_single_case, parse_targets
from conformance.toolchains.toolchain import (
    MANAGED_TOOLCHAINS,
    Toolchain,
    get_default_toolchain_name,
    is_toolchain_installed,
)

_KEY_PREFIX = "computes "
# Another release may trace the same case to another jaxpr.
_TRACING_PACKAGES = ("jax", "flax")


@dataclass(frozen=True)
class CaseComparison:
    """The sizes at which a case has changed, or the reason why it could not be built."""

    changed_labels: list[str] = field(default_factory=list)
    error: str | None = None


def compute_case_fingerprint(
    session: Session, toolchain: Toolchain, case: CaseInfo, all_sizes: Iterable[Sizes]
) -> dict[str, str]:
    """Return a fingerprint entry for each of `all_sizes` at which `case` builds."""
    fingerprint = {}
    for encoded_sizes in dict.fromkeys(map(json.dumps, all_sizes)):
        try:
            digest = _compute_digest(session, toolchain, case, json.loads(encoded_sizes))
        except StepError:
            continue
        fingerprint[_KEY_PREFIX + encoded_sizes] = digest
    return fingerprint


def compare_case(
    reference: str, settings: Settings, recorded: Mapping[str, str], result: Result
) -> CaseComparison:
    """Rebuild the case `reference`, and compare it with the fingerprint `recorded` for `result`.

    This installs nothing. An interpreter path in the report is untrusted, and is never run.
    """
    toolchain_name = get_single_toolchain(settings, "verify") or get_default_toolchain_name()
    if result.toolchain in MANAGED_TOOLCHAINS and not settings.toolchains:
        toolchain_name = result.toolchain
    settings = replace(settings, scheduler=None, expectations=None)
    digests = {
        key.removeprefix(_KEY_PREFIX): digest
        for key, digest in recorded.items()
        if key.startswith(_KEY_PREFIX)
    }
    if not digests:
        return CaseComparison(error="the report has no digest of it. Run the gate again.")
    if not is_toolchain_installed(toolchain_name, settings.requirements):
        return CaseComparison(error=f"the toolchain {toolchain_name} is not installed")
    changed_labels = []
    with (
        tempfile.TemporaryDirectory() as log_directory,
        Session(settings, SILENT, Path(log_directory)) as session,
    ):
        try:
            toolchain = session.get_toolchain(toolchain_name)
            for package in _TRACING_PACKAGES:
                if toolchain.versions.get(package) != result.versions.get(package):
                    return CaseComparison(error=f"the gate had a different version of {package}")
            case = find_single_case(session, toolchain, parse_targets([reference])[0])
            for encoded_sizes, digest in digests.items():
                sizes = json.loads(encoded_sizes)
                if not _has_digest(digest, session, toolchain, case, sizes):
                    changed_labels.append(format_case_label(case.name, sizes))
        except (StepError, UsageError) as error:
            return CaseComparison(changed_labels, get_first_line(error))
    return CaseComparison(changed_labels)


def _has_digest(
    digest: str, session: Session, toolchain: Toolchain, case: CaseInfo, sizes: Sizes
) -> bool:
    """Return whether `case` has `digest`. A case that raises an ordinary error has changed."""
    try:
        return _compute_digest(session, toolchain, case, sizes) == digest
    except StepError as error:
        if error.cause != "error":
            raise
        return False


def _compute_digest(session: Session, toolchain: Toolchain, case: CaseInfo, sizes: Sizes) -> str:
    function = "conformance.reference.evaluate:compute_case_digest"
    call = CaseCall(
        toolchain,
        function,
        {"case": case.to_worker_arguments(sizes)},
        "build",
        format_case_label(case.name, sizes),
    )
    return str(session.evaluate(call))

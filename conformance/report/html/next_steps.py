"""The page's "What to do next" section: advice and suggested commands."""

import shlex
from pathlib import Path

from conformance.report import repairs, text
from conformance.report.html.size_budget import format_message, format_name
from conformance.results import LOCALIZABLE_COMMANDS, REMOTE, Report, Result

_MAX_LISTED_CULPRITS = 3
_MAX_LISTED_CASES = 5

Step = dict[str, str]


def list_next_steps(report: Report, report_directory: Path) -> list[Step]:
    """Return the suggested steps. Each has the key `words`, and optionally `command`."""
    steps = []
    if not report.finished:
        cause = "was interrupted" if report.interrupted else "is still running, or it died"
        steps.append(_build_step(f"The job {cause}. Only a job that runs to completion can pass."))
    failures = [
        result for result in report.results if result.fails and not result.is_unexpected_pass
    ]
    if failures:
        steps += _list_failure_steps(report, failures, report_directory)
    if arguments := repairs.build_fix_arguments(report, report_directory):
        steps.append(_build_step("Search for rewrites that make the model pass:", *arguments))
    if report.remedies:
        steps.append(
            _build_step("Or use one of the workarounds below, which leave the model as it is.")
        )
    if any(result.is_unexpected_pass for result in report.results):
        steps.append(
            _build_step(
                "A known failure now passes. If the fault is fixed, remove its entry from the "
                "expectations file; --update-expectations does so."
            )
        )
    if report.verdict == "pass":
        steps += _list_pass_steps(report, report_directory)
    steps += _list_unavailable_steps(report)
    if report.finished:
        unchecked_gates = [
            gate for gate in report.gates if not _has_available_result(report.select_gate(gate))
        ]
        if unchecked_gates:
            gate_names = format_name(text.format_truncated_list(unchecked_gates))
            steps.append(_build_step(f"These gates checked nothing: {gate_names}."))
    if report.verdict == "pass":
        return steps or [_build_step("Nothing. All that ran passed.")]
    return steps or [
        _build_step("Nothing was checked. Read the notes below, and the logs directory.")
    ]


def is_explained(result: Result) -> bool:
    return bool(result.culprits or result.evidence.get("explanation"))


def is_unexpectedly_unavailable(result: Result) -> bool:
    return result.status == "unavailable" and not result.expected


def _has_available_result(report: Report) -> bool:
    return not all(map(is_unexpectedly_unavailable, report.results))


def _list_failure_steps(
    report: Report, failures: list[Result], report_directory: Path
) -> list[Step]:
    if any(map(is_explained, failures)):
        return _list_culprit_steps(failures) + _list_unexplained_steps(
            report, failures, report_directory
        )
    command = report.command
    if command in LOCALIZABLE_COMMANDS and any(result.is_localizable for result in failures):
        advice = "Find the op at fault, and get a reproducer for it:"
        return [
            _build_step(
                advice, "explain", repairs.format_path_argument(report_directory / "report.json")
            )
        ]
    advice = {
        "bisect": "Use a release on the passing side of a threshold below, if there is one.",
        "compare": "See below where the tensors differ. --rtol and --atol set another tolerance.",
    }.get(command, "Fix what the failures below name, then run the command again.")
    return [_build_step(advice)]


def _list_culprit_steps(failures: list[Result]) -> list[Step]:
    culprits = [culprit for result in failures for culprit in result.culprits]
    if not culprits:
        return [
            _build_step("No single op was found at fault. Each card below says what was tried.")
        ]
    descriptions = list(
        dict.fromkeys(
            format_name(culprit.get("op"))
            + (f" at {format_name(culprit['source'])}" if culprit.get("source") else "")
            + (f" (a fault in {format_name(culprit['blame'])})" if culprit.get("blame") else "")
            for culprit in culprits
        )
    )
    overflow_note = (
        f", and {len(descriptions) - _MAX_LISTED_CULPRITS:,} more"
        if descriptions[_MAX_LISTED_CULPRITS:]
        else ""
    )
    steps = [
        _build_step(f"Work around {', '.join(descriptions[:_MAX_LISTED_CULPRITS])}{overflow_note}.")
    ]
    if any(culprit.get("reproducer") for culprit in culprits):
        steps.append(
            _build_step("To report it upstream, send the reproducer that is linked below.")
        )
    return steps


def _list_unexplained_steps(
    report: Report, failures: list[Result], report_directory: Path
) -> list[Step]:
    """Return steps for the failures that remain after `explain` ran on only some of them."""
    unexplained = [result for result in failures if not is_explained(result)]
    if report.lines:
        # In a sweep or bisection, `explain` processes only a few failures of each kind.
        explained_kinds = {
            (result.column, result.status, result.stage)
            for result in report.results
            if is_explained(result)
        }
        unexplained = [
            result
            for result in unexplained
            if (result.column, result.status, result.stage) not in explained_kinds
        ]
    steps = []
    if localizable := [result for result in unexplained if result.is_localizable]:
        cases = list(dict.fromkeys(result.gate or result.case for result in localizable))
        case_options = [] if cases[_MAX_LISTED_CASES:] else [f"--case={case}" for case in cases]
        advice = f"Not yet explained: {_summarize_failures(localizable)}. Find the ops at fault:"
        steps.append(
            _build_step(
                advice,
                "explain",
                repairs.format_path_argument(report_directory / "report.json"),
                *case_options,
            )
        )
    if unlocalizable := [result for result in unexplained if not result.is_localizable]:
        steps.append(
            _build_step(
                f"Also fix {_summarize_failures(unlocalizable)}, which explain cannot help with."
            )
        )
    return steps


def _summarize_failures(results: list[Result]) -> str:
    labels = text.format_truncated_list(list(dict.fromkeys(result.label for result in results)))
    noun = "failure" if len(results) == 1 else "failures"
    return f"{len(results):,} {noun} of {format_name(labels)}"


def _list_unavailable_steps(report: Report) -> list[Step]:
    unavailable = list(filter(is_unexpectedly_unavailable, report.results))
    if not unavailable:
        return []
    required = (
        [result for result in unavailable if result.required]
        if _has_available_result(report)
        else unavailable
    )
    columns = format_name(
        ", ".join(dict.fromkeys(result.column for result in required or unavailable))
    )
    advice = (
        f"Not checked: {columns}. Fix the cause, or leave out what you do not ship to."
        if required
        else f"Not checked, and not required: {columns}. If you ship there, fix the cause."
    )
    # `doctor` checks only the local machine, so it cannot diagnose a remote device.
    has_local_start_failure = any(
        result.stage == "start" and result.browser != REMOTE for result in required or unavailable
    )
    if report.command == "doctor" or not has_local_start_failure:
        return [_build_step(advice)]
    return [_build_step(f"{advice} To check this machine:", "doctor")]


def _list_pass_steps(report: Report, report_directory: Path) -> list[Step]:
    steps = []
    if any(result.expected for result in report.results):
        steps.append(_build_step("Nothing new is wrong. The known failures below are still there."))
    if report.gates or (report.command == "gate" and report.model):
        advice = "Just before you publish, check that the files are still those that passed:"
        steps.append(_build_step(advice, *repairs.build_verify_arguments(report, report_directory)))
    return steps


def _build_step(advice: str, *arguments: str) -> Step:
    command = (
        {"command": format_message(shlex.join(["conformance", *arguments]))} if arguments else {}
    )
    return {"words": advice, **command}

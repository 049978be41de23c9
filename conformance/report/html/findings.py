"""The page's cards: one for each failure, expected or not, and each cause of unavailability."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from conformance.formats.registry import get_runtime_format, list_runtime_names
from conformance.report import costs, text
from conformance.report.html.next_steps import is_explained, is_unexpectedly_unavailable
from conformance.report.html.size_budget import SizeBudget, format_message, format_name
from conformance.report_types import Culprit
from conformance.results import OutputResult, Report, Result

_MAX_ENTRIES_PER_KIND = 20
_SAFE_RELATIVE_PATH = re.compile(r"(\w[\w.+=-]*/)*\w[\w.+=-]*", re.ASCII)
_HTTPS_URL = re.compile(r"https://[!-~]{1,500}")
_FILE_LABELS = {"reproducer": "Reproducer", "draft": "Draft of a bug report"}


def get_status_css_class(result: Result) -> str:
    """Return the CSS class that colors `result`: `fail`, `known`, `pass` or `absent`."""
    if result.fails:
        return "fail"
    if result.expected:
        return "known"
    return "pass" if result.status == "pass" else "absent"


def build_cards(
    results: Iterable[Result], report: Report, budget: SizeBudget
) -> tuple[list[dict[str, Any]], dict[int, int]]:
    """Return the cards, and the card index by `id(result)` for each result that has a card."""
    axes = list(dict.fromkeys(line.axis for line in report.lines))
    toolchains = text.abbreviate_toolchains(report.results)
    passes: dict[tuple[str, str | None], list[Result]] = {}
    for result in report.results:
        if result.status == "pass":
            passes.setdefault((result.label, result.toolchain), []).append(result)

    failure_groups: dict[str, list[Result]] = {}
    for result in sorted(results, key=lambda result: (not result.fails, not is_explained(result))):
        # Identical failures share a card: a case that fails to build does so on every runtime.
        setting = _format_toolchain_and_versions(result, axes, toolchains)
        card_context = (setting, result.expectation, result.evidence.get("explanation"))
        key = repr((result.label, text.list_failure_details(result), result.culprits, card_context))
        failure_groups.setdefault(key, []).append(result)

    cards: list[dict[str, Any]] = []
    card_indices: dict[int, int] = {}
    for group in failure_groups.values():
        first = group[0]
        row_passes = passes.get((first.label, first.toolchain), [])
        card = _build_failure_card(
            group,
            _format_toolchain_and_versions(first, axes, toolchains),
            _describe_other_format_passes(first, row_passes),
        )
        if not budget.try_reserve("findings", card):
            break
        card_indices |= dict.fromkeys(map(id, group), len(cards))
        cards.append(card)
    budget.record_counts("failures", included_count=len(cards), total_count=len(failure_groups))
    _add_pictures(cards, [group[0] for group in failure_groups.values()], budget)

    unavailable_groups = group_unavailable_results(report)
    unavailable_cards = budget.take_fitting(
        "notes", map(_build_unavailable_card, unavailable_groups), "causes of unavailable results"
    )
    for group, card in zip(unavailable_groups, unavailable_cards, strict=False):
        card_indices |= dict.fromkeys(map(id, group), len(cards))
        cards.append(card)
    return cards, card_indices


def group_unavailable_results(report: Report) -> list[list[Result]]:
    """Group the unavailable results by cause, with the required ones first."""
    groups: dict[tuple[bool, str], list[Result]] = {}
    for result in sorted(
        filter(is_unexpectedly_unavailable, report.results), key=lambda result: not result.required
    ):
        groups.setdefault((result.required, result.message), []).append(result)
    return list(groups.values())


def _build_unavailable_card(group: list[Result]) -> dict[str, Any]:
    first = group[0]
    return {
        "tone": get_status_css_class(first),
        "mark": text.format_status(first),
        "case": format_name(
            text.format_truncated_list(list(dict.fromkeys(result.label for result in group)))
        ),
        "where": format_name(", ".join(dict.fromkeys(result.column for result in group))),
        "setting": "required" if first.required else "not required",
        "message": format_message(first.message),
    }


def _describe_other_format_passes(failure: Result, passes: list[Result]) -> str:
    """Return a remark if `explain` could use none of `passes` because they are in other formats."""
    if not (passes and is_explained(failure)):
        return ""
    if {result.runtime for result in (failure, *passes)} - set(list_runtime_names()):
        return ""
    if any(result.runtime in get_runtime_format(failure.runtime).runtimes for result in passes):
        return ""
    columns = text.format_truncated_list(list(dict.fromkeys(result.column for result in passes)))
    return format_name(
        f"This case passes on {columns}, but in another format, so as another model."
    )


def _add_pictures(cards: list[dict[str, Any]], results: list[Result], budget: SizeBudget) -> None:
    total_count = 0
    included_count = 0
    for card, result in zip(cards, results, strict=False):
        for output_entry, output in zip(
            card.get("outputs", []), _list_mismatched_outputs(result), strict=False
        ):
            total_count += bool(output.picture)
            if output.picture and budget.try_reserve("pictures", output.picture):
                output_entry["picture"] = output.picture
                included_count += 1
    budget.record_counts("pictures", included_count=included_count, total_count=total_count)


def _build_failure_card(group: list[Result], setting: str, remark: str) -> dict[str, Any]:
    first = group[0]
    mismatches = _list_mismatched_outputs(first)
    # The details of a mismatch begin with one line for each mismatched output.
    details = text.list_failure_details(first)
    explanation = first.evidence.get("explanation") or []
    counts = {"wrong outputs": len(mismatches), "culprits": len(first.culprits)}
    other_run_details = [_list_run_details(result) for result in group[1:]]
    card = {
        "tone": get_status_css_class(first),
        "mark": text.format_status(first),
        "case": format_name(first.label),
        "where": format_name(", ".join(dict.fromkeys(result.column for result in group))),
        "setting": format_name(setting),
        "message": format_message("\n".join(details[len(mismatches) :])),
        "outputs": list(map(_build_output_entry, mismatches[:_MAX_ENTRIES_PER_KIND], details)),
        "culprits": [
            _build_culprit_entry(culprit) for culprit in first.culprits[:_MAX_ENTRIES_PER_KIND]
        ],
        "explanation": format_message(" ".join(map(str, explanation))),
        "remark": remark,
        "reason": first.expected and first.expectation and format_message(first.expectation.reason),
        "links": _build_links(first),
        "facts": [
            detail
            for detail in _list_run_details(first)
            if all(detail in run_details for run_details in other_run_details)
        ],
        "costs": [
            format_name(f"Cost on {result.column}: {cost_text}")
            for result in group[:_MAX_ENTRIES_PER_KIND]
            if (cost_text := costs.format_cost_with_caveat(result))
        ],
        "more": [
            f"{count - _MAX_ENTRIES_PER_KIND:,} more {description} are in report.json."
            for description, count in counts.items()
            if count > _MAX_ENTRIES_PER_KIND
        ],
    }
    return {key: value for key, value in card.items() if value}


def _list_mismatched_outputs(result: Result) -> list[OutputResult]:
    return [
        output
        for output in result.outputs
        if output.status != "pass" and result.status == "mismatch"
    ]


def _format_toolchain_and_versions(
    result: Result, axes: Sequence[str], toolchains: Mapping[str | None, str]
) -> str:
    """Format the toolchain of `result`, and the version of any bisected package."""
    releases = [f"{axis}=={result.versions[axis]}" for axis in axes if axis in result.versions]
    return ", ".join(dict.fromkeys(filter(None, [toolchains[result.toolchain], *releases])))


def _build_output_entry(output: OutputResult, detail_line: str) -> dict[str, Any]:
    worst_elements = (
        [output.worst, *output.also_wrong][:_MAX_ENTRIES_PER_KIND] if output.worst else []
    )
    return {
        "name": format_name(output.name),
        "message": format_message(
            detail_line.removeprefix(text.to_single_line(f"{output.name}: "))
        ),
        "worst": [
            [format_name(element.index), format_name(element.expected), format_name(element.actual)]
            for element in worst_elements
        ],
    }


def _build_culprit_entry(culprit: Culprit) -> dict[str, Any]:
    fields = {
        key: format_name(culprit.get(key))
        for key in ("op", "node", "source", "blame")
        if culprit.get(key)
    }
    if "node" in fields:
        fields["node"] += text.format_additional_nodes(culprit)
    return fields | {
        "message": format_message(culprit.get("message") or ""),
        "files": [
            _build_file_link(label, culprit.get(key))
            for key, label in _FILE_LABELS.items()
            if culprit.get(key)
        ],
        "confirmed": bool(culprit.get("confirmed")) if culprit.get("reproducer") else None,
    }


def _build_links(result: Result) -> list[dict[str, str]]:
    links = (
        [_build_file_link("Compiled HLO", result.evidence["hlo"])]
        if "hlo" in result.evidence
        else []
    )
    if result.expectation and (link := result.expectation.link):
        is_url = _HTTPS_URL.fullmatch(link)
        links.append(
            {"words": format_name(link), "href": link} if is_url else {"words": format_name(link)}
        )
    return links


def _build_file_link(label: str, path: object) -> dict[str, str]:
    """Build a link to the file at `path` in the report directory.

    A report is untrusted input, so a path that could leave the directory is shown as text only.
    """
    if isinstance(path, str) and _SAFE_RELATIVE_PATH.fullmatch(path):
        return {"words": label, "href": path}
    return {"words": f"{label}: {format_name(path)}"}


def _list_run_details(result: Result) -> list[str]:
    shapes = ", ".join(f"{port} {shape}" for port, shape in result.shapes.items())
    run_details = {
        "Inputs": shapes,
        "Flags": ", ".join(f"{flag}={value}" for flag, value in result.flags.items()),
        "GPU calls": "" if result.gpu_calls is None else f"{result.gpu_calls:,}",
    }
    return [format_name(f"{label}: {value}") for label, value in run_details.items() if value]

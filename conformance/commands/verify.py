"""`verify`: check that a report shows a passing gate for the model to be published."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from conformance.config.configuration import Configuration
from conformance.config.options import ALL, Settings
from conformance.config.runtime_matrix import is_in_browser, plan_configs
from conformance.config.settings import build_settings
from conformance.errors import UsageError, check_names
from conformance.formats.models import (
    compute_file_digests,
    describe_changed_files,
    is_same_model,
    read_model,
)
from conformance.formats.registry import FORMATS, list_runtime_names
from conformance.gating.case_digest import compare_case
from conformance.gating.configured_gates import Gate, list_configured_gates
from conformance.gating.fingerprint import (
    is_case_present,
    list_fingerprint_errors,
    list_uncompared_files,
)
from conformance.gating.oracle import Oracle
from conformance.io.expectations import read_expectations
from conformance.report import text
from conformance.report.caveats import list_gate_caveats
from conformance.report.json_file import read_report
from conformance.report.result_settings import get_result_settings
from conformance.results import (
    DEFAULT_BROWSER,
    GatedModel,
    Report,
    Result,
    format_browser_name,
    format_column_name,
)
from conformance.runner.run_trial import apply_expectations

_COLUMN_OPTIONS = ("runtimes", "profiles", "browsers")


@dataclass(frozen=True)
class Verification:
    """The reasons not to publish a model and, if there are none, what the gate checked."""

    errors: list[str]
    summary: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
    gate: str | None = None


@dataclass(frozen=True, kw_only=True)
class _Requirements:
    """What must have passed. `settings` and `oracle` are those configured for the gate."""

    settings: Settings
    oracle: Oracle | None = None
    usage_error: str | None = None
    runtimes: Sequence[str] | None
    allow_expected: bool
    strict: bool


def verify(
    configuration: Configuration,
    model: Path | None,
    report_file: Path,
    runtimes: Sequence[str] | None,
    *,
    allow_expected: bool,
    strict: bool,
) -> list[tuple[Path, Verification]]:
    """Verify each gate of `model`, or every configured gate if `model` is None."""
    if runtimes is not None and not runtimes:
        raise UsageError("--runtimes names no runtime")
    check_names("runtime", runtimes or (), [*list_runtime_names(), ALL])
    gates = list_configured_gates(configuration) if configuration.gates or model is None else []
    if model and not model.exists():
        raise UsageError(f"{model} does not exist")
    report = read_report(report_file)
    make_requirements = partial(
        _Requirements, runtimes=runtimes, allow_expected=allow_expected, strict=strict
    )
    targets: list[tuple[Path, str | None, _Requirements]] = [
        (
            model or gate.model,
            gate.name,
            make_requirements(
                settings=gate.settings, oracle=gate.oracle, usage_error=gate.usage_error
            ),
        )
        for gate in (_find_configured_gates(model, gates, report) if model else gates)
    ]
    if model and not targets:
        default_requirements = make_requirements(
            settings=build_settings(configuration.select_defaults(_COLUMN_OPTIONS))
        )
        targets = [
            (model, name, default_requirements)
            for name in _find_reported_gates(model, report) or [None]
        ]
    return [
        (path, replace(_verify_gate(path, name, report, report_file, requirements), gate=name))
        for path, name, requirements in targets
    ]


def _find_configured_gates(model: Path, gates: Sequence[Gate], report: Report) -> list[Gate]:
    """Return the gates of `model`. A copy must pass all the gates of its original."""
    originals = [model]
    if not any(is_same_model(gate.model, model) for gate in gates):
        gate_names = _find_reported_gates(model, report)
        model_digests = gates and _list_model_digests(model)
        originals = [
            gate.model
            for gate in gates
            if gate.name in gate_names
            or (model_digests and model_digests == _list_model_digests(gate.model))
        ]
    return [
        gate for gate in gates if any(is_same_model(gate.model, original) for original in originals)
    ]


def _list_model_digests(model: Path) -> list[str]:
    try:
        return list(compute_file_digests(read_model(model)).values())
    except UsageError:
        return []


def _find_reported_gates(model: Path, report: Report) -> list[str | None]:
    """Return the names of the gates whose digests match `model`, or else whose path matches."""
    if not report.gates:
        return []
    with contextlib.suppress(UsageError):
        artifact = read_model(model)
        matching_names = [
            name
            for name, gated in report.gates.items()
            if not describe_changed_files(gated, artifact)
        ]
        if matching_names:
            return list(matching_names)
    return [name for name, gated in report.gates.items() if is_same_model(Path(gated.path), model)]


def _verify_gate(
    model: Path, name: str | None, report: Report, report_file: Path, requirements: _Requirements
) -> Verification:
    if requirements.usage_error or not model.exists():
        return Verification([requirements.usage_error or f"{model} does not exist"])
    full_report = report
    if name in report.gates:
        report = report.select_gate(name)
    elif report.gates:
        gate_label = name or "of these bytes: this is another model, or a copy that has changed"
        return Verification([f"{report_file} has no gate {gate_label}"])
    if report.command == "gate" and not report.finished:
        return Verification([f"the gate behind {report_file} did not finish"])
    if report.command != "gate" or report.model is None:
        return Verification([f"{report_file} is a report of `{report.command}`, not of `gate`"])
    if report.model.refusal:
        return Verification([f"the gate was refused: {report.model.refusal}"])
    if report.shard and report.shard.count > 1:
        error_message = f"{report_file} is only one shard of a gate; `conformance merge` joins them"
        return Verification([error_message])
    try:
        artifact = read_model(model)
    except UsageError as error:
        return Verification([f"the model is not the one that was gated: {error}"])
    format = FORMATS[artifact.format]
    runtimes = requirements.runtimes
    gated = report.model
    required_runtimes = runtimes or requirements.settings.runtimes or format.gate_defaults
    unavailable_runtimes: list[str] = []
    if ALL in required_runtimes:
        # An optional runtime is exempt only if the gate tried it and it was unavailable.
        unavailable_runtimes = [
            name for name in _list_unavailable_runtimes(report) if name not in required_runtimes
        ]
        required_runtimes = [
            name
            for name in dict.fromkeys([*format.runtimes, *required_runtimes])
            if name not in (ALL, *unavailable_runtimes)
        ]
        runtimes = None
        report = replace(
            report, results=[r for r in report.results if r.runtime not in unavailable_runtimes]
        )
    results = [r for r in report.results if runtimes is None or r.runtime in runtimes]
    caveats = list_gate_caveats(full_report, name if full_report.gates else None, results)
    caveats += [
        f"{name} was not checked, as the gate's machine lacked it" for name in unavailable_runtimes
    ]
    errors = describe_changed_files(gated, artifact)
    if requirements.oracle:
        fingerprint_arguments = requirements.oracle, requirements.settings, gated.terms
        errors += list_fingerprint_errors(*fingerprint_arguments) + _list_stale_expectation_errors(
            results, requirements.settings
        )
        if missing_files := list_uncompared_files(*fingerprint_arguments):
            missing_text = text.format_truncated_list(missing_files)
            caveats.append(f"Not here, and so not compared with the gate's: {missing_text}")
    errors += _list_result_errors(results, gated, required_runtimes, requirements.allow_expected)
    errors += _list_missing_column_errors(
        results, replace(requirements.settings, runtimes=required_runtimes)
    )
    if requirements.oracle and is_case_present(requirements.oracle) and not errors:
        reference = str(requirements.oracle.reference)
        gate_packages = get_result_settings(results[0], report).get("requirements", [])
        settings = replace(
            requirements.settings, requirements=requirements.settings.requirements or gate_packages
        )
        comparison = compare_case(reference, settings, gated.terms, results[0])
        errors += [
            f"the case {label} no longer computes what it did at the gate. Its weights have "
            "probably changed."
            for label in comparison.changed_labels
        ]
        if comparison.error:
            caveats.append(
                f"The case was not built again to compare its weights: {comparison.error}"
            )
    if requirements.strict:
        errors += [f"--strict refuses this: {caveat}" for caveat in caveats]
    summary = [
        *_describe_scope(report, results, required_runtimes),
        *text.describe_tolerance_overrides(results),
    ]
    return Verification(errors, summary, caveats)


def _list_unavailable_runtimes(report: Report) -> list[str]:
    """Return the optional runtimes that were unavailable in every result."""
    available_runtimes = {
        r.runtime for r in report.results if r.required or r.status != "unavailable"
    }
    return list(
        dict.fromkeys(r.runtime for r in report.results if r.runtime not in available_runtimes)
    )


def _list_stale_expectation_errors(results: Sequence[Result], settings: Settings) -> list[str]:
    file = settings.expectations
    expected_failures = [result for result in results if result.expected]
    if not (expected_failures and file and file.exists()):
        return []
    entries = read_expectations(file)
    unlisted_failures = (
        result for result in expected_failures if not apply_expectations(result, entries).expected
    )
    return [
        f"{text.format_heading(result)} is {result.status}, which {file} no longer expects"
        for result in unlisted_failures
    ]


def _list_missing_column_errors(results: Sequence[Result], settings: Settings) -> list[str]:
    """Return an error for each configured profile or browser that the gate did not run."""
    checked_columns = {format_column_name(r.runtime, r.profile, r.browser) for r in results}
    configs = (config for config in plan_configs(settings) if config.profile or settings.browsers)
    missing = (
        config
        for config in configs
        if config.name not in checked_columns and is_in_browser(config.runtime)
    )
    return [f"{config.name} is configured, but was not checked by the gate" for config in missing]


def _list_result_errors(
    results: Sequence[Result],
    gated: GatedModel,
    required_runtimes: Sequence[str],
    allow_expected: bool,
) -> list[str]:
    # All required runtimes must have run in the same browser.
    browsers = _list_browsers(results) or [DEFAULT_BROWSER]
    errors = min(
        (
            _list_unchecked_runtime_errors(results, gated, required_runtimes, browser)
            for browser in browsers
        ),
        key=len,
    )
    for result in results:
        if result.is_unexpected_pass:
            errors.append(f"{text.format_heading(result)} passed, though it was expected to fail")
        elif result.expected and not allow_expected and result.runtime in required_runtimes:
            hint = "an expected failure; --allow-expected accepts it"
            errors.append(f"{text.format_heading(result)} is {result.status}, {hint}")
        elif result.status != "pass" and not result.expected:
            errors.append(f"{text.format_heading(result)} is {result.status}")
    return errors


def _list_unchecked_runtime_errors(
    results: Sequence[Result], gated: GatedModel, required_runtimes: Sequence[str], browser: str
) -> list[str]:
    """Return an error for each required runtime that did not run (in `browser`, if any)."""
    browser_results = (result for result in results if _get_browser(result) in (None, browser))
    checked_runtimes = {
        result.runtime for result in browser_results if result.profile is None
    } & set(required_runtimes)
    # The reference also ran the model, but counts only if another runtime matched it.
    reference = gated.reference_runtime
    if (
        checked_runtimes
        and reference
        and (browser == DEFAULT_BROWSER or not _is_known_browser_runtime(reference))
    ):
        checked_runtimes.add(reference)
    columns = (
        format_column_name(name, None, browser if is_in_browser(name) else None)
        for name in required_runtimes
        if name not in checked_runtimes
    )
    return [f"{column} was not checked by the gate" for column in columns]


def _get_browser(result: Result) -> str | None:
    """Return the browser of `result`. Reports that predate --browser imply the default."""
    name = format_browser_name(result.browser, result.device)
    return name or (DEFAULT_BROWSER if _is_known_browser_runtime(result.runtime) else None)


def _is_known_browser_runtime(runtime: str) -> bool:
    """Like `is_in_browser`, but accept an unknown `runtime` from a later release's report."""
    return runtime in list_runtime_names() and is_in_browser(runtime)


def _list_browsers(results: Sequence[Result]) -> list[str]:
    return list(dict.fromkeys(filter(None, map(_get_browser, results))))


def _describe_passing_browsers(
    report: Report, results: Sequence[Result], required_runtimes: Sequence[str]
) -> Iterator[str]:
    """Yield each browser where all `required_runtimes` passed, with its version or user agent."""
    assert report.model is not None
    for browser in _list_browsers(results):
        browser_results = [result for result in results if _get_browser(result) == browser]
        is_checked = not _list_unchecked_runtime_errors(
            results, report.model, required_runtimes, browser
        )
        if is_checked and all(result.status == "pass" for result in browser_results):
            device = report.environment.get("runtimes", {}).get(browser_results[0].column, {})
            version = browser_results[0].versions.get(browser) or device.get("details", {}).get(
                "user_agent"
            )
            yield f"{browser} ({version})" if version else browser


def _describe_scope(
    report: Report, results: Sequence[Result], required_runtimes: Sequence[str]
) -> list[str]:
    """Return the summary lines that say what the gate checked."""
    failing_columns = {result.column for result in report.results if result.status != "pass"}
    references = (get_result_settings(result, report).get("reference") for result in results)
    names_by_heading = {
        "Passed on": [result.column for result in results if result.column not in failing_columns],
        "Passed in the browsers": list(
            _describe_passing_browsers(report, results, required_runtimes)
        ),
        "Compared with": [str(reference) for reference in references],
        "Failed as expected on": [result.column for result in results if result.expected],
        "Left out by --runtimes": [
            r.column + (" (did not pass)" if r.column in failing_columns else "")
            # List failures first, so that the suffix does not appear to apply to the whole list.
            for r in sorted(report.results, key=lambda r: r.column not in failing_columns)
            if r.runtime not in {result.runtime for result in results}
        ],
    }
    return [
        f"{heading}: {', '.join(dict.fromkeys(names))}"
        for heading, names in names_by_heading.items()
        if names
    ]

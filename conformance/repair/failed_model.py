"""Selection of the model in a report that `fix` repairs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from conformance.artifacts import BoundModel
from conformance.cases import format_case_label
from conformance.config.options import Settings
from conformance.config.runtime_matrix import restore_config
from conformance.errors import UsageError, check_names
from conformance.formats.registry import get_export_target
from conformance.report.repairs import is_fixable
from conformance.report.result_settings import get_result_settings
from conformance.report.text import format_truncated_list
from conformance.results import Result
from conformance.runtimes.protocol import RuntimeConfig
from conformance.storage.stored_report import StoredReport, find_oracle_entry


@dataclass(frozen=True)
class FailedModel:
    """A model, all its `results` in a report, and the `failures` among them to repair."""

    stored: StoredReport
    model: BoundModel
    results: list[Result]
    failures: list[Result]

    def merge_settings(self, base_settings: Settings) -> Settings:
        """Return `base_settings` overridden by the settings of the failed job."""
        first_failure = self.failures[0]
        job_settings = get_result_settings(first_failure, self.stored.report)
        stored_failure = find_oracle_entry(first_failure) or {}
        return replace(
            self.stored.restore_settings(base_settings, first_failure),
            seed=job_settings.get("seed", 0),
            rtol=stored_failure.get("rtol"),
            atol=stored_failure.get("atol"),
        )

    def list_runtime_configs(self, settings: Settings) -> list[RuntimeConfig]:
        """Return the config of each runtime that ran or was required, including the reference."""
        results = [
            result for result in self.results if result.required or result.status != "unavailable"
        ]
        gated_model = self.stored.report.model
        if gated_model and (runtime := gated_model.reference_runtime):
            reference_result = Result(case="", runtime=runtime, status="pass", stage="compare")
            results.insert(0, replace(reference_result, flags=_get_common_flags(results)))
        return list(
            {result.column: restore_config(result, settings) for result in results}.values()
        )

    def get_expected_failures(self) -> dict[str, Result]:
        """Return an expected failure for each column that has one and needs no repair."""
        failing_columns = {result.column for result in self.failures}
        return {
            result.column: result
            for result in self.results
            if result.expected and result.column not in failing_columns
        }


def _get_common_flags(results: Sequence[Result]) -> dict[str, bool | int | float]:
    return next((result.flags for result in results if not result.profile), {})


def select_failed_model(stored: StoredReport, case: str | None, settings: Settings) -> FailedModel:
    """Return the report's failing model, selected by `case` and the filters in `settings`."""
    if stored.report.gates:
        stored, case = _select_failed_gate(stored, case)
    report = stored.report
    report_path = stored.directory / "report.json"
    if not report.finished:
        raise UsageError(f"the job behind {report_path} did not finish. Run it again.")
    if report.shard and report.shard.count > 1 and report.model:
        raise UsageError(
            f"{report_path} is only one shard of a gate; `conformance merge` joins them"
        )
    if case:
        names = (
            name
            for result in report.results
            for name in (result.case, format_case_label(result.case, result.sizes))
        )
        check_names("case", [case], dict.fromkeys(names))
    check_names(
        "runtime",
        settings.only_runtimes or (),
        dict.fromkeys(result.runtime for result in report.results),
    )
    results_by_model: dict[str, list[Result]] = {}
    for result in report.results:
        if _is_selected(result, case, settings):
            name = (result.signature or "") if report.model else _format_export_label(result)
            results_by_model.setdefault(name, []).append(result)
    failures_by_model = {
        name: [result for result in results if is_fixable(result)]
        for name, results in results_by_model.items()
    }
    if any(result.fails for results in failures_by_model.values() for result in results):
        failures_by_model = {
            name: [result for result in results if result.fails]
            for name, results in failures_by_model.items()
        }
    failures_by_model = {name: results for name, results in failures_by_model.items() if results}
    if not failures_by_model:
        gate_prefix = next(
            (f"the gate {result.gate} in " for result in report.results if result.gate), ""
        )
        raise UsageError(
            f"{gate_prefix}{report_path} has no failure of a tfjs, ONNX or LiteRT model, "
            "so there is nothing to fix"
        )
    if len(failures_by_model) > 1:
        model_names = format_truncated_list(list(failures_by_model))
        if report.model:
            raise UsageError(
                f"several signatures fail in {report_path}: {model_names}. `fix` repairs one at "
                "a time: gate the model with --signature NAME, and give that report."
            )
        raise UsageError(
            f"several models fail in {report_path}: {model_names}. Choose one with --case, "
            "--toolchain and --runtimes."
        )
    ((name, failures),) = failures_by_model.items()
    if (
        len(
            {
                repr(get_result_settings(result, report) | {"timeout": 0})
                for result in results_by_model[name]
            }
        )
        > 1
    ):
        raise UsageError(
            f"{report_path} joins jobs with different settings. Give the one that failed."
        )
    if any(result.device for result in results_by_model[name]):
        raise UsageError(
            f"{report_path} joins several devices. Give the report of the one that failed."
        )
    failures.sort(key=lambda result: find_oracle_entry(result) is None)
    model = None if find_oracle_entry(failures[0]) is None else stored.load_model(failures[0])
    if model is None:
        raise UsageError(
            f"{stored.directory} does not hold the failure's tensors. Check it again, alone."
        )
    return FailedModel(stored, model, results_by_model[name], failures)


def _select_failed_gate(stored: StoredReport, case: str | None) -> tuple[StoredReport, str | None]:
    """Return the gate named `case` or the only failing gate, and the remaining case filter."""
    report = stored.report
    if case in report.gates:
        return stored.select_gate(case), None
    fixable = [
        result
        for result in report.results
        if is_fixable(result) and _is_selected(result, case, Settings())
    ]
    candidates = [result for result in fixable if result.fails] or fixable
    names = list(dict.fromkeys(result.gate or result.case for result in candidates))
    if len(names) > 1:
        raise UsageError(
            f"several gates fail: {format_truncated_list(names)}. Choose one with --case."
        )
    return stored.select_gate(next(iter(names), None)), case


def _is_selected(result: Result, case: str | None, settings: Settings) -> bool:
    return (
        case in (None, result.case, format_case_label(result.case, result.sizes))
        and result.runtime in (settings.only_runtimes or [result.runtime])
        and (not settings.toolchains or result.toolchain in settings.toolchains)
    )


def _format_export_label(result: Result) -> str:
    format = get_export_target(result.runtime, result.profile)
    return f'"{format_case_label(result.case, result.sizes)}" as {format} from {result.toolchain}'

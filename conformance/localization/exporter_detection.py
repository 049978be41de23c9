"""Detection of the exporter that produced a gated model, by reproducing its failure."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from conformance.artifacts import BoundModel
from conformance.cases import CaseInfo
from conformance.formats.registry import get_export_target
from conformance.localization.failure import Failure
from conformance.localization.symptoms import get_symptom
from conformance.report_types import StoredFailureRecord
from conformance.runner.feeds import is_bitwise_equal
from conformance.runner.providers import ModelProvider
from conformance.runner.trial import Outcome, Trial
from conformance.session.built_case import BuiltCase


def detect_export_target(failure: Failure, stored_failure: StoredFailureRecord) -> str:
    """Return the export target that fails exactly as the model does, or else the default one."""
    format = failure.format
    # A model that is stored in the report was exported by that run, so its target is known.
    if not (format.alternative_export_targets and failure.model) or stored_failure["model"]:
        return get_export_target(failure.config.runtime, failure.config.profile)
    file, name, sizes = (stored_failure["case"][key] for key in ("file", "attribute", "sizes"))
    case = CaseInfo(failure.result.case, file, name, file, {}, [], None, None)
    built_case = BuiltCase(failure.session, failure.get_toolchain(), case, sizes)
    original_outcome = failure.check_model(failure.config)
    trial = built_case.create_trial(inputs=failure.sample.inputs)
    for export_target in format.alternative_export_targets:
        target_outcome = failure.run_trial(
            failure.config,
            override_export_target(trial, format.name, export_target),
            failure.override,
        )
        if _is_same_outcome(original_outcome, target_outcome):
            failure.notes.append(
                f"The case fails in the same way with export --to {export_target}."
            )
            return export_target
    return format.name


def override_export_target(trial: Trial, format: str, export_target: str) -> Trial:
    return replace(
        trial, model_provider=_ExportTargetOverride(trial.model_provider, format, export_target)
    )


def _is_same_outcome(first: Outcome, second: Outcome) -> bool:
    first_outputs = first.actual or {}
    second_outputs = second.actual or {}
    has_same_symptom = (
        get_symptom(first.result) == get_symptom(second.result)
        and first_outputs.keys() == second_outputs.keys()
    )
    return has_same_symptom and all(
        is_bitwise_equal(array, second_outputs[name]) for name, array in first_outputs.items()
    )


@dataclass(frozen=True)
class _ExportTargetOverride:
    """A ModelProvider that exports `format` by `export_target`."""

    provider: ModelProvider
    format: str
    export_target: str

    def list_export_targets(self) -> Collection[str]:
        return self.provider.list_export_targets()

    def get_model(self, export_target: str) -> BoundModel:
        return self.provider.get_model(
            self.export_target if export_target == self.format else export_target
        )

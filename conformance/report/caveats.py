"""Caveats: what a pass did not check, or checked with relaxed or nondefault settings.

The verdict line counts them, and `verify --strict` refuses a report that has any.
"""

import json
from collections.abc import Iterable, Iterator, Sequence

from conformance.formats.registry import FORMATS, get_runtime_format, list_runtime_names
from conformance.report.listing import format_truncated_list, group_by_key, group_by_message
from conformance.report.result_settings import get_result_settings
from conformance.results import GatedModel, Line, Report, Result

_MAX_LISTED_OUTPUTS = 10


def list_caveats(report: Report) -> list[str]:
    """Return one line for each caveat of the passing results of `report`."""
    caveats = []
    for gate in dict.fromkeys(result.gate for result in report.results):
        results = [result for result in report.results if result.gate == gate]
        caveats += list_gate_caveats(report, gate, results)
    return caveats + [caveat for line in report.lines for caveat in _iter_search_caveats(line)]


def list_gate_caveats(report: Report, gate: str | None, results: Sequence[Result]) -> list[str]:
    """Return the caveats of `results`, which belong to the gate named `gate` in `report`."""
    passes = [result for result in results if result.status == "pass"]
    if not passes:
        return []
    model = report.gates.get(gate or "", report.model)
    gpu_active_columns = {result.column for result in passes if result.gpu_calls}
    caveats_by_column = []
    for result in passes:
        caveats_by_column += [(text, result.column) for text in _iter_deviations(result, report)]
        if result.gpu_calls == 0 and result.column not in gpu_active_columns:
            caveats_by_column.append(("No GPU work", result.column))
    caveats = [
        f"{text} on {', '.join(columns)}"
        for text, columns in group_by_key(caveats_by_column).items()
    ]
    if model:
        caveats += _iter_model_caveats(report, gate, model)
    prefix = f"{gate}: " if gate else ""
    warnings = group_by_message((result, text) for result in passes for text in result.warnings)
    return [prefix + caveat for caveat in caveats] + warnings


def describe_explicit_tolerance(result: Result, report: Report) -> str:
    """Return the options that replaced a result's automatic tolerance, such as `--atol 0.1`."""
    values = {key: get_result_settings(result, report).get(key) for key in ("rtol", "atol")}
    return " ".join(f"--{key} {value}" for key, value in values.items() if value is not None)


def _iter_deviations(result: Result, report: Report) -> Iterator[str]:
    """Yield each option that relaxed the comparison or made the runtime differ from an app's."""
    settings = get_result_settings(result, report)
    tolerance = describe_explicit_tolerance(result, report)
    if tolerance or any(output.precision == "override" for output in result.outputs):
        yield f"A given tolerance ({tolerance or 'from the case, or not recorded'})"
    for bound in settings.get("require", []):
        yield f"--require {bound} in place of the elementwise rule"
    for mask in settings.get("masks", []):
        yield f"--mask {mask}"
    if result.unjudged_outputs:
        names = format_truncated_list(result.unjudged_outputs, _MAX_LISTED_OUTPUTS)
        yield f"No verdict for {names}"
    script = settings.get("init_script")
    is_known_runtime = result.runtime in list_runtime_names()
    if script and is_known_runtime and get_runtime_format(result.runtime).takes_script_options:
        yield f"The init script {script}"
    # A profile's flags are not a caveat, because the column name already identifies the profile.
    if not result.profile:
        for name, value in result.flags.items():
            yield f"The flag {name}={json.dumps(value)}"


def _iter_model_caveats(report: Report, gate: str | None, model: GatedModel) -> Iterator[str]:
    if runtime := model.reference_runtime:
        yield (
            f"The reference is {runtime} running this same model, so the converter was not "
            "checked. A JAX case or saved outputs would check it."
        )
    passes = [
        result for result in report.results if result.gate == gate and result.status == "pass"
    ]
    runtimes = {result.runtime for result in passes} | set(filter(None, [runtime]))
    baselines = FORMATS[model.format].localization.baselines if model.format in FORMATS else ()
    if model.is_quantized and baselines and runtimes == {baselines[0].runtime}:
        yield (
            f"Only {baselines[0].runtime} ran this quantized model, so other runtimes may compute "
            "it differently. --runtimes adds others."
        )
    if names := _list_unchecked_signatures(report, model):
        yield f"These signatures were not checked: {', '.join(names)}. --signature selects one."


def _list_unchecked_signatures(report: Report, model: GatedModel) -> list[str]:
    """Return the signatures of `model` that passed in no gate of the same model files."""
    gates = [name for name, other in report.gates.items() if other.files == model.files]
    results: Iterable[Result] = (
        result for result in report.results if not report.gates or result.gate in gates
    )
    checked_names = {result.signature for result in results if result.status == "pass"}
    return [name for name in model.signatures if name not in checked_names]


def _iter_search_caveats(line: Line) -> Iterator[str]:
    unchecked_count = line.listed - len(set(map(str, line.probed)) - set(line.skipped))
    if unchecked_count > 0:
        yield (
            f"{line.case}: {unchecked_count:,} of the {line.listed:,} values of {line.axis} were "
            "skipped or not probed"
        )

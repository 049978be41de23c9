"""Conversion of a finding to a culprit, with a verified reproducer and a draft bug report."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from conformance.artifacts import Array
from conformance.errors import StepError, TimedOutError
from conformance.formats.registry import get_exporter, get_runtime_spec
from conformance.localization.failure import Failure, Finding
from conformance.report import reproducers
from conformance.report.text import list_failure_details
from conformance.report_types import INIT_SCRIPT, Culprit
from conformance.runner.feeds import build_feed
from conformance.runtimes.browser import BrowserRuntime
from conformance.workers.processes import run_process

_STARTUP_TIMEOUT_SECONDS = 120
_MAX_DESCRIBED_NODES = 20
_MAX_SHOWN_VALUES = 16
NO_REPRODUCER: Culprit = {
    "source": None,
    "shapes": [],
    "reproducer": None,
    "draft": None,
    "confirmed": False,
}


def write_culprit_files(failure: Failure, finding: Finding, number: int) -> Culprit:
    """Write and run a reproducer for `finding`, write a draft report, and return the culprit."""
    nodes = finding.subgraph.reported_nodes
    node_names = (
        node.name
        for subgraph in (finding.subgraph, *finding.duplicates)
        for node in subgraph.reported_nodes
    )
    culprit: Culprit = {
        **NO_REPRODUCER,
        "op": " + ".join(node.op for node in nodes),
        "node": ", ".join(node.name for node in nodes),
        "nodes": list(dict.fromkeys(node_names)),
        "source": ", ".join(dict.fromkeys(filter(None, (node.source for node in nodes)))) or None,
        "blame": finding.blame,
        "message": "\n".join(
            [*finding.remarks, *list_failure_details(replace(finding.result, evidence={}))]
        ),
        "shapes": [list(array.shape) for array in finding.sample.inputs.values()],
    }
    session = failure.session
    stem = f"repro/{failure.result.slug}-{number}"
    diagnosis = reproducers.Diagnosis(
        culprit,
        finding.result,
        failure.result,
        _describe_subgraph(failure, finding),
        finding.config.init_script,
    )
    page_runtime = (
        get_runtime_spec(finding.config.runtime).reproducer_runtime if finding.model else None
    )
    if page_runtime:
        page_finding = replace(finding, config=replace(finding.config, runtime=page_runtime))
        name, is_confirmed = _write_and_run_page(failure, page_finding, diagnosis, f"{stem}.html")
        culprit["reproducer"] = name
        culprit["confirmed"] = is_confirmed
    elif script := _render_script(failure, finding, diagnosis):
        name = session.add_report_file(f"{stem}.py", script)
        culprit["reproducer"] = name
        culprit["confirmed"] = _run_reproducer_script(failure, finding, session.settings.out / name)
    # A fault in the user's init script needs no upstream bug report.
    if finding.blame != INIT_SCRIPT:
        draft = reproducers.render_bug_report(diagnosis, finding.program)
        culprit["draft"] = session.add_report_file(f"{stem}.md", draft)
    return culprit


def _describe_subgraph(failure: Failure, finding: Finding) -> list[str]:
    """Return one line per input, constant and node (with attributes) of the finding's subgraph."""
    tensors = dict(finding.sample.inputs)
    if finding.program or not (finding.model and failure.format.localization.create_extractor):
        return [_format_tensor(name, array) for name, array in tensors.items()]
    extractor = failure.format.localization.create_extractor(finding.model.artifact)
    full_graph = extractor.graph.build_subgraph(extractor.graph.visible_nodes)
    tensors = {
        extractor.tensors[name]: array for name, array in build_feed(finding.model, tensors).items()
    }
    for name in full_graph.constants:
        constant = extractor.get_constant(name)
        if constant is not None:
            tensors[name] = constant
    lines = [_format_tensor(name, array) for name, array in tensors.items()]
    for node in full_graph.nodes[:_MAX_DESCRIBED_NODES]:
        attributes = (
            f"{name}={value!r}" for name, value in extractor.get_attributes(node.name).items()
        )
        arguments = ", ".join([*node.inputs, *attributes])
        lines.append(f"{', '.join(node.outputs)} = {node.op}({arguments})")
    return lines


def _format_tensor(name: str, array: Array) -> str:
    values = f" = {array.tolist()}" if array.size <= _MAX_SHOWN_VALUES else ""
    return f"{name}: {array.dtype.name}{list(array.shape)}{values}"


def _write_and_run_page(
    failure: Failure, finding: Finding, diagnosis: reproducers.Diagnosis, name: str
) -> tuple[str, bool]:
    """Return the name under which the page was written, and whether it reproduces the failure."""
    model = finding.model
    sample = finding.sample
    assert model is not None
    # The page is written and run locally, even if a cluster runs the models.
    runtime = failure.session.get_local_runtime(finding.config)
    assert isinstance(runtime, BrowserRuntime)
    library = runtime.library
    request = library.build_request(model.artifact, {"run": build_feed(model, sample.inputs)})
    checks = reproducers.build_checks(sample.expected, finding.result, model.outputs)
    page = reproducers.render_page(
        diagnosis,
        library.get_options(),
        library.get_standalone_files(),
        model.artifact,
        request,
        checks,
    )
    name = failure.session.add_report_file(name, page)
    try:
        verdict = runtime.run_reproducer(
            failure.session.settings.out / name, failure.session.timeouts
        )
    except TimedOutError:
        return name, finding.result.cause == "timed-out"
    except StepError:
        return name, False
    return name, bool(verdict == _get_expected_verdict(finding))


def _render_script(
    failure: Failure, finding: Finding, diagnosis: reproducers.Diagnosis
) -> str | None:
    """Return the source of a Python reproducer, or None if no template applies to `finding`."""
    format = failure.format
    model = finding.model
    sample = finding.sample
    template_arguments: dict[str, Any] = {"program": finding.program}
    template = format.localization.reproducer_template
    output_names = None
    if finding.export_target and format.exporting.exporter:
        template = get_exporter(finding.export_target, failure.get_toolchain()).reproducer_template
    elif model and not finding.program:
        output_names = model.outputs
        feed = build_feed(model, sample.inputs)
        template_arguments = {"model": model.artifact.path.read_bytes(), "feed": feed}
    checks = reproducers.build_checks(sample.expected, finding.result, output_names)
    on_gpu = get_runtime_spec(finding.config.runtime).needs_cuda
    return template and reproducers.render_script(
        template, diagnosis, checks, on_gpu=on_gpu, **template_arguments
    )


def _run_reproducer_script(failure: Failure, finding: Finding, path: Path) -> bool:
    toolchain = failure.get_toolchain()
    is_on_gpu = get_runtime_spec(finding.config.runtime).needs_cuda
    try:
        process = run_process(
            [toolchain.python, path.absolute()],
            "run the reproducer",
            cwd=failure.session.create_scratch_directory(),
            environment=toolchain.build_environment(gpu=is_on_gpu),
            timeout=_STARTUP_TIMEOUT_SECONDS + failure.session.settings.timeout,
        )
    except StepError:
        return finding.result.cause == "timed-out"
    verdict = _get_expected_verdict(finding)
    return f"REPRODUCED ({verdict})" in process.stdout or (
        verdict == "raised" and process.returncode < 0
    )


def _get_expected_verdict(finding: Finding) -> str:
    return "wrong" if finding.result.status == "mismatch" else "raised"

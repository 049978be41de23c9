"""Checking a model with quantized activations node by node, on the runtime's own values.

One activation that two correct runtimes round in opposite directions changes everything after it,
so their outputs differ by enough to hide a fault.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from conformance.artifacts import Array, Artifact, BoundModel, Tensors
from conformance.compare import Tolerance, compare
from conformance.compare.noise import Noise
from conformance.compare.precision import UINT8_WEIGHTS_CLASS
from conformance.compare.scales import LONG_SLICE_LENGTH
from conformance.errors import FATAL_CAUSES, StepError, TooNoisyError, get_first_line
from conformance.graph.editing import CutModels
from conformance.results import OutputResult, Result
from conformance.runner.comparator import OutputComparator
from conformance.runner.feeds import build_feed
from conformance.runner.providers import GraphMeter
from conformance.runner.sample import Sample
from conformance.runtimes.protocol import Device, Execution

# Kernels round a requantized value differently, by one step.
_MAX_STEP_COUNT = 1.01
# They do so only near a tie, so not in most elements.
_MAX_DIFFERING_FRACTION = 0.75


def list_noisy_outputs(
    comparator: OutputComparator, baseline: Sample, actual: Tensors
) -> list[str]:
    """Return the outputs after quantized activations that are not clearly those of `baseline`."""
    strict_tolerance = Tolerance(noise=Noise("sigma", np.zeros(()), is_from_graph=True))
    return [
        name
        for name, array in actual.items()
        if comparator.model.get_output_port(name).has_quantized_activations
        and comparator.get_tolerance_sources(name, array).can_measure
        and compare(name, array, baseline.expected[name], strict_tolerance).status != "pass"
    ]


def check_nodes(
    result: Result,
    model: BoundModel,
    inputs: Tensors,
    graph_meter: GraphMeter,
    run: Callable[[Artifact, Tensors], Execution],
    baseline_name: str | None,
) -> Result:
    """Return `result` after the check. `run` runs a model on the runtime under test.

    Raise if the check cannot run and the outputs alone are too noisy to compare.
    """
    names = [
        name for name in model.outputs if model.get_output_port(name).has_quantized_activations
    ]
    try:
        message = _find_wrong_node(model.artifact, build_feed(model, inputs), graph_meter, run)
    except StepError as error:
        if error.cause in FATAL_CAUSES:
            raise
        warning = (
            "its quantized activations were not compared node by node, so a fault of a few percent "
            f"could pass: {get_first_line(error)}"
        )
        if result.status == "pass" and any(output.past_cap for output in result.outputs):
            raise TooNoisyError(warning, "compare") from None
        return replace(result, warnings=[*result.warnings, warning])

    def update_output(output: OutputResult) -> OutputResult:
        if output.name not in names:
            return output
        if message is None:
            return replace(output, past_cap=0) if output.status == "pass" else output
        return replace(
            output,
            status="mismatch",
            message=message,
            pattern="node",
            share=None,
            past_cap=0,
            compared_with=baseline_name,
            blame="runtime",
        )

    return result.with_outputs(list(map(update_output, result.outputs)))


def _find_wrong_node(
    artifact: Artifact,
    feed: Tensors,
    graph_meter: GraphMeter,
    run: Callable[[Artifact, Tensors], Execution],
) -> str | None:
    """Describe the first tensor that a baseline computes differently from the same operands."""
    cuts = graph_meter.cut_at_activations(artifact)
    if not cuts.inputs:
        raise StepError("the main graph has none")
    execution = run(cuts.exposed, feed)
    actual = execution.outputs["run"]
    fed_inputs = feed | {input_name: actual[name] for name, input_name in cuts.inputs.items()}
    expected = graph_meter.run_on_baseline(cuts.fed, fed_inputs)
    comparator = _build_comparator(cuts, fed_inputs, expected, execution.device, graph_meter)
    for name in (port.name for port in cuts.fed.outputs):
        if name in cuts.steps:
            output = _compare_quantized(name, actual[name], expected[name], cuts.steps[name])
        else:
            sample = replace(comparator.sample, expected={name: expected[name]})
            (output,) = replace(comparator, sample=sample).compare_outputs([actual])
        if output.status != "pass":
            return (
                f"{cuts.descriptions.get(name, name)} differs from a baseline runtime's, given the "
                f"same quantized activations: {output.message}"
            )
    return None


def _build_comparator(
    cuts: CutModels,
    inputs: Tensors,
    expected: Tensors,
    device: Device | None,
    graph_meter: GraphMeter,
) -> OutputComparator:
    # No quantized activation is rounded between two cuts.
    is_trigonometric = any(port.trigonometric for port in cuts.fed.outputs)
    ports = tuple(
        replace(port, arithmetic_class=None, trigonometric=is_trigonometric)
        if port.arithmetic_class in (None, UINT8_WEIGHTS_CLASS)
        else port
        for port in cuts.fed.outputs
    )
    model = BoundModel.from_artifact(replace(cuts.fed, outputs=ports))
    sample = Sample(inputs, expected, "runtime")
    return OutputComparator(sample, model, device or Device(), Tolerance(), graph_meter)


def _compare_quantized(name: str, actual: Array, expected: Array, step: float) -> OutputResult:
    actual, expected = (array.astype(np.float32) for array in (actual, expected))
    output = compare(name, actual, expected, Tolerance(atol=_MAX_STEP_COUNT * step))
    if output.status != "pass" or np.unique(expected).size < LONG_SLICE_LENGTH:
        return output
    differing_fraction = np.mean(np.abs(actual - expected) > step / 2)
    if differing_fraction <= _MAX_DIFFERING_FRACTION:
        return output
    return compare(name, actual, expected, Tolerance(atol=step / 2))

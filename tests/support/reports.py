"""Builders of synthetic results and reports."""

from dataclasses import replace

import numpy as np

from conformance.compare import compare
from conformance.compare.thumbnail import build_thumbnail
from conformance.results import (
    GatedModel,
    KnownFailure,
    Line,
    OutputResult,
    Point,
    Report,
    Result,
    Threshold,
)

GRADIENT = np.outer(np.linspace(0, 1, 160), np.linspace(0, 1, 160)).astype(np.float32)
KNOWN_FAILURE = KnownFailure("mismatch", "The kernel drops a row.", "https://example.org/bugs/1")
MODEL = GatedModel("m.onnx", "onnx", {"m.onnx": "ab12"}, "e.npz")


def make_passing_result(case="fine", runtime="tfjs-cpu", **fields):
    return Result(
        **{"case": case, "runtime": runtime, "status": "pass", "stage": "compare"} | fields
    )


def make_mismatch_result(case="outer", runtime="tfjs-webgl", actual=0 * GRADIENT, **fields):
    picture = build_thumbnail(actual, GRADIENT, actual != GRADIENT)
    output = replace(compare("output_0", actual, GRADIENT), picture=picture)
    return make_passing_result(
        case, runtime, **{"status": "mismatch", "outputs": [output]} | fields
    )


def make_report(*results, command="run", **fields):
    return Report(**{"command": command, "results": list(results), "finished": True} | fields)


def make_search_report(command, axis, values, error_ratios, case="outer", row="tfjs-webgl"):
    """Return a report of one search, with a threshold at the first of `error_ratios` above 1."""
    first_failure_index = next(
        index for index, error_ratio in enumerate(error_ratios) if error_ratio > 1
    )
    points = [
        Point("mismatch" if error_ratio > 1 else "pass", False, 1, error_ratio)
        for error_ratio in error_ratios
    ]
    location = {"case": case, "toolchain": None, "axis": axis, "fixed": {}}
    coverage = {"skipped": {}, "widest_gap": None, "ran_out_of_budget": False}
    line = Line(**location, **coverage, listed=len(values), probed=values, points={row: points})
    bounds = {"below": values[first_failure_index - 1], "above": values[first_failure_index]}
    threshold = Threshold(
        **location, **bounds, runtime=row, changes=["verdict"], explanation="Why."
    )
    axis_field = "sizes" if command == "sweep" else "versions"
    results = [
        (make_mismatch_result if error_ratio > 1 else make_passing_result)(
            case, row, **{axis_field: {axis: value}}
        )
        for value, error_ratio in zip(values, error_ratios, strict=True)
    ]
    return make_report(*results, command=command, lines=[line], thresholds=[threshold])


def make_result_with_error_ratio(runtime, error_ratio, precision="float32", **fields):
    """Return a passing result whose output has the given `error_ratio`."""
    output = OutputResult("y", "pass", elements=4, share=error_ratio, precision=precision)
    return make_passing_result("m", runtime, outputs=[output], **fields)


def make_unavailable_result(case="fine", runtime="jax-cuda", **fields):
    cause = {"status": "unavailable", "stage": "start", "message": "no NVIDIA GPU was found"}
    return make_passing_result(case, runtime, **cause | {"required": False} | fields)


def make_gate_report(*results, **fields):
    return make_report(*results, **{"command": "gate", "model": MODEL} | fields)


def make_multi_gate_report(**results):
    """Return a report of several gates. Each keyword maps a gate name to its results."""
    gates = {
        name: GatedModel(f"{name}.onnx", "onnx", {"f": f"sum of {name}"}, "e.npz")
        for name in results
    }
    labeled_results = (
        replace(result, gate=name)
        for name, gate_results in results.items()
        for result in gate_results
    )
    return make_report(*labeled_results, command="gate", gates=gates)

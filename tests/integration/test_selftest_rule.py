"""The self-test's JavaScript gives the gate's verdict on outputs near each boundary of the rule."""

import itertools
import json
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from conformance.artifacts import Artifact, BoundModel, Port, get_dtype_kind
from conformance.compare import Tolerance, compare
from conformance.compare.noise import MeasuredNoise, Noise
from conformance.runner.comparator import OutputComparator
from conformance.runner.sample import Sample
from conformance.runtimes.protocol import Device
from conformance.selftest_bundle.module import build_module
from conformance.selftest_bundle.packing import pack_document
from conformance.selftest_bundle.samples import build_output_rule
from tests.support.cli import SCRIPTS
from tests.support.models import generate_floats

FLOAT16_DEVICE = Device(driver="unknown", precision="f16-textures")
SHAPE = (6, 20)


def create_comparator(expected, *, device=None, noise=None, where=None, **override):
    model = Artifact("onnx", Path(), (), (Port("y", trigonometric=True),))
    sample = Sample(
        {},
        {"y": expected},
        noise=MeasuredNoise(regimes={"own": {"y": noise}} if noise else {}),
        where={} if where is None else {"y": where},
    )
    return OutputComparator(
        sample, BoundModel.from_artifact(model), device or Device(), Tolerance(**override)
    )


def compute_statuses(directory, pairs):
    """Return the gate's statuses and the self-test's, for `pairs` of comparator and output."""

    def describe_output(array):
        return {"name": "y", "kind": get_dtype_kind(array.dtype), "shape": array.shape}

    cases = []
    gate_statuses = []
    rules = {}
    for comparator, actual in pairs:
        expected = comparator.sample.expected["y"]
        if id(comparator) not in rules:
            rules[id(comparator)] = build_output_rule(comparator, [], "y", expected)
        output_spec = describe_output(expected) | {"rules": {"device": rules[id(comparator)]}}
        cases.append({"due": output_spec, "found": describe_output(actual) | {"data": actual}})
        output = compare("y", actual, expected, comparator.compute_tolerance("y", actual))
        exceeds_cap = output.status == "pass" and output.past_cap
        gate_statuses.append("unjudged" if exceeds_cap else output.status)
    for name, content in zip(("json", "bin"), pack_document({"cases": cases}), strict=True):
        (directory / f"selftest.{name}").write_bytes(content)
    script = SCRIPTS / "selftest_compare.mjs"
    return gate_statuses, json.loads(subprocess.check_output(["node", script, directory]))


def replace_elements(array, index, value):
    copy = array.copy()
    copy[index] = value
    return copy


def generate_corrupted_outputs(expected):
    yield from (
        expected,
        np.zeros_like(expected),
        expected.T,
        expected[None],
        expected.real > 0,
    )
    for error in np.logspace(-7, 0, 8).tolist():
        yield replace_elements(expected, (2, 3), expected[2, 3] + error)
        yield expected * (1 + error)
    for rows in (np.s_[0, :10], np.s_[:2]):
        yield replace_elements(expected, rows, expected[rows] + 0.5)
    for index, value in itertools.product([(0, 0), (0, 1)], [np.nan, np.inf, -np.inf, 0]):
        yield replace_elements(expected, index, value)
    yield replace_elements(expected, np.s_[:, 7], expected[:, 7].mean())
    yield replace_elements(expected, np.s_[4], expected[4].mean())


def generate_float_outputs():
    values = generate_floats(*SHAPE)
    yield from (values, values.astype(np.float64), values + 1j * generate_floats(*SHAPE, seed=1))
    yield replace_elements(replace_elements(values, (0, 0), np.nan), (0, 1), np.inf)
    # Slices that vary by less than a low-precision tolerance.
    yield replace_elements(values, np.s_[:, 7], 0.004 * values[:, 7])
    yield replace_elements(values, np.s_[:, 7], 0.004 * values[:, 7]) * np.complex64(1j)


def test_rule_matches_gate_on_floats(tmp_path):
    mask = np.broadcast_to(np.arange(6)[:, None] != 2, SHAPE)
    settings = [
        *({}, {"device": FLOAT16_DEVICE}, {"device": Device(driver="unknown")}),
        *({"atol": 1e-3}, {"atol": 0}, {"rtol": 1e-2}, {"where": mask, "device": FLOAT16_DEVICE}),
        *({"noise": Noise("sigma", np.float32(sigma))} for sigma in (2e-5, 0.002, 0.05, 0.12)),
    ]
    comparators = [
        create_comparator(x, **options)
        for x, options in itertools.product(generate_float_outputs(), settings)
    ]
    pairs = [
        (comparator, actual)
        for comparator in comparators
        for actual in generate_corrupted_outputs(comparator.sample.expected["y"])
    ]
    gate_statuses, selftest_statuses = compute_statuses(tmp_path, pairs)
    assert selftest_statuses == gate_statuses
    assert min(Counter(gate_statuses)[status] for status in ("pass", "mismatch", "unjudged")) >= 5


@pytest.mark.parametrize("gain", [1, 1j])
def test_rule_rejects_constant_slice_within_noise(tmp_path, gain):
    expected = (
        replace_elements(generate_floats(*SHAPE), np.s_[:, 7], 1 + 1e-3 * generate_floats(6)) * gain
    )
    comparator = create_comparator(expected, device=FLOAT16_DEVICE)
    comparator.sample.noise.traits = ["float16"]
    comparator.sample.noise.regimes |= {
        "own": {"y": Noise("sigma", np.float32(0))},
        "float16": {"y": Noise("sigma", np.float32(0.5))},
    }
    expected[:, 7] += np.linspace(0, 0.05, 6) * gain
    constant, halved = (
        replace_elements(expected, np.s_[:, 7], gain + k * (expected[:, 7] - gain))
        for k in (0, 0.5)
    )
    gate_statuses, selftest_statuses = compute_statuses(
        tmp_path, [(comparator, constant), (comparator, halved)]
    )
    assert gate_statuses == ["mismatch", "pass"]
    assert selftest_statuses == gate_statuses


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint8])
def test_rule_matches_gate_on_integer_near_ties(tmp_path, dtype):
    expected = np.array([[3, 1, 2], [0, 5, 4]], dtype)
    swapped = np.array([[1, 3, 2], [0, 5, 4]], dtype)
    noises = [
        *(None, Noise("range", np.stack([expected, replace_elements(expected, (0, 0), 5)]))),
        *(Noise(kind, np.stack([expected, swapped])) for kind in ("choice", "ranking")),
    ]
    outputs = [swapped, expected.astype(np.float32), replace_elements(expected, (1, 2), 9)]
    outputs += [replace_elements(expected, (0, 0), value) for value in range(7)]
    masks = [None, np.array([[True] * 3, [False] * 3])]
    pairs = [
        (create_comparator(expected, noise=noise, where=where), actual)
        for noise, where, actual in itertools.product(noises, masks, outputs)
    ]
    gate_statuses, selftest_statuses = compute_statuses(tmp_path, pairs)
    assert selftest_statuses == gate_statuses
    assert gate_statuses.count("pass") > 2 * len(noises)


def test_rule_handles_scalars_empty_outputs_booleans_and_large_integers(tmp_path):
    large = np.array([2**53 + 1])
    pairs = [
        *((np.float32(2), np.float32(value)) for value in (2, 2.1)),
        *((np.zeros((0, 3), np.float32), np.zeros((0, n), np.float32)) for n in (3, 4)),
        *((np.array([True, False]), np.array([True, value])) for value in (False, True)),
        *((large, large - step) for step in (0, 1)),
    ]
    comparisons = [
        (create_comparator(np.asarray(expected)), np.asarray(actual)) for expected, actual in pairs
    ]
    gate_statuses, selftest_statuses = compute_statuses(tmp_path, comparisons)
    assert gate_statuses == ["pass", "mismatch"] * 4
    assert selftest_statuses == gate_statuses


@pytest.mark.parametrize("library", ["tfjs", "ort", "litert"])
def test_module_is_single_file_under_13_5_kb(library):
    module = build_module(library)
    assert len(module.encode()) < 13_500
    assert module.count("export ") == 1
    assert module.count("import ") == 0


def test_near_ties_that_fall_one_way_fail_in_both(tmp_path):
    expected = np.arange(100, 200, dtype=np.int32)
    noise = Noise("range", np.stack([expected - 1, expected]))
    comparator = create_comparator(expected, noise=noise)
    pairs = [(comparator, expected - (np.arange(100) < count)) for count in (50, 90, 91, 100)]
    gate_statuses, selftest_statuses = compute_statuses(tmp_path, pairs)
    assert gate_statuses == selftest_statuses == ["pass", "pass", "mismatch", "mismatch"]

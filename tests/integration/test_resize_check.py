"""The resize check compares outputs at another size with the reference, or between runtimes."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import conformance
from conformance.artifacts import Artifact, BoundModel, Port
from conformance.errors import CrashedError, StepError, TimedOutError, UnsupportedError
from conformance.runner.resized_inputs import iter_resized_inputs, list_dynamic_axes
from tests.support.cli import write_cases
from tests.support.fake_runtime import (
    FakeRuntimeHarness,
    compute_correct_output,
    compute_incorrect_output,
    make_conditional_behavior,
    make_raising_behavior,
)
from tests.support.models import generate_floats, make_placeholder, make_tfjs_node, write_tfjs
from tests.support.verify import verify_model

SAMPLE = generate_floats(8)
_BATCH_IS_ONE = """
    batch = Shape<end=1>(x)
    one = Constant<value=int64[1]{1}>()
    is_one = Equal(batch, one)
    gain = Cast<to=1>(is_one)
    activation = Tanh(x)
"""
# Each graph computes tanh at batch 1.
GRAPHS = {
    "healthy": "y = Tanh(x)",
    "zeros": _BATCH_IS_ONE + "y = Mul(activation, gain)",
    "nans": _BATCH_IS_ONE + "scaled = Mul(activation, gain)\n y = Div(scaled, gain)",
    "raises": "shape = Constant<value=int64[2]{1,32}>()\n t = Tanh(x)\n y = Reshape(t, shape)",
}


def write_onnx_text(path, body, signature="(float[b,32] x) => (float[b,32] y)"):
    text = f'<ir_version: 9, opset_import: ["":18]> graph {signature} {{ {body} }}'
    onnx.save(onnx.parser.parse_model(text), path)
    return path


def gate_saved(directory, model, inputs, expected, **options):
    np.savez(directory / "x.npz", x=inputs)
    np.savez(directory / "y.npz", y=expected)
    files = {"inputs": directory / "x.npz", "expected": directory / "y.npz"}
    return conformance.gate(model, out=directory / "out", **files, **options)


def gate_tanh(directory, graph_name):
    model = write_onnx_text(directory / "model.onnx", GRAPHS[graph_name])
    return gate_saved(directory, model, generate_floats(1, 32), np.tanh(generate_floats(1, 32)))


def list_strict_objections(directory):
    model = directory / "model.onnx"
    report = directory / "out"
    return verify_model(model, report, None, allow_expected=False, strict=True).errors


def is_longer(call):
    return call.n > len(SAMPLE)


def list_statuses(report):
    return [(result.runtime, result.sample, result.status) for result in report.results]


@pytest.fixture
def fakes(tmp_path):
    return FakeRuntimeHarness(tmp_path)


@pytest.fixture(scope="module")
def exit_codes_with_case(tmp_path_factory):
    directory = tmp_path_factory.mktemp("with_case")
    write_cases(directory / "cases.py", "net = case(lambda: (jnp.tanh, (floats(1, 32),)))")
    entries = ['reference = "cases.py"']
    for name, body in GRAPHS.items():
        write_onnx_text(directory / f"{name}.onnx", body)
        entries.append(f'[[gate]]\nname = "{name}"\nmodel = "{name}.onnx"')
    (directory / "conformance.toml").write_text("\n".join(entries))
    report = conformance.gate(config=directory / "conformance.toml", out=directory / "out")
    return {name: report.select_gate(name).exit_code for name in GRAPHS}


@pytest.mark.parametrize(
    ("graph_name", "exit_code"), [("healthy", 0), ("zeros", 1), ("nans", 1), ("raises", 1)]
)
def test_other_size_is_compared_with_case(exit_codes_with_case, graph_name, exit_code):
    assert exit_codes_with_case[graph_name] == exit_code


@pytest.mark.parametrize("graph_name", ["zeros", "nans"])
def test_blank_other_size_without_case_is_incomplete(tmp_path, graph_name):
    report = gate_tanh(tmp_path, graph_name)
    assert report.exit_code == 3
    assert "x=[2, 32]" in report.results[0].message


def test_dynamic_axis_with_one_size_is_caveat(tmp_path):
    assert gate_tanh(tmp_path, "raises").exit_code == 0
    (objection,) = list_strict_objections(tmp_path)
    assert "axis 0 of x" in objection


def test_healthy_dynamic_model_has_no_caveat(tmp_path):
    assert gate_tanh(tmp_path, "healthy").exit_code == 0
    assert list_strict_objections(tmp_path) == []


def test_each_dynamic_axis_needs_second_size(tmp_path):
    body = "shape = Constant<value=int64[2]{3,0}>()\n t = Tanh(x)\n y = Reshape(t, shape)"
    model = write_onnx_text(tmp_path / "model.onnx", body, "(float[b,n] x) => (float[b,n] y)")
    (result,) = gate_saved(
        tmp_path, model, generate_floats(3, 5), np.tanh(generate_floats(3, 5))
    ).results
    assert result.warnings == [
        "the model does not fix axis 0 of x, but it ran at no other size there"
    ]


def test_other_size_is_compared_with_reference_model(tmp_path):
    model = write_onnx_text(tmp_path / "model.onnx", GRAPHS["zeros"])
    reference = write_onnx_text(tmp_path / "reference.onnx", GRAPHS["healthy"])
    report = conformance.gate(
        model, reference=reference, shapes={"x": [1, 32]}, out=tmp_path / "out"
    )
    assert report.exit_code == 1


def test_webgl_integer_addition_fails_at_other_size(tmp_path):
    nodes = [
        make_placeholder("x", [-1], "DT_INT32"),
        make_tfjs_node("y", "AddV2", "x", "x", T={"type": "DT_INT32"}),
    ]
    model = write_tfjs(tmp_path / "add", nodes, {"y": "y:0"})
    values = 100_000_001 + np.arange(127, dtype=np.int32)
    report = gate_saved(tmp_path, model, values, 2 * values)
    assert list_statuses(report) == [
        ("tfjs-cpu", 0, "pass"),
        ("tfjs-webgl", 0, "mismatch"),
        ("tfjs-wasm", 0, "pass"),
        ("tfjs-webgl", 1, "mismatch"),
    ]
    assert report.results[-1].shapes == {"x": [159]}
    assert "kept" in report.results[-1].evidence


@pytest.mark.parametrize("faulty_name", ["a", "b", "c"])
def test_resize_check_fails_only_minority_runtime(fakes, faulty_name):
    behaviors = dict.fromkeys("abc", compute_correct_output) | {
        faulty_name: make_conditional_behavior(is_longer, compute_incorrect_output)
    }
    report = fakes.gate([SAMPLE], **behaviors)
    assert {result.runtime for result in report.results if result.fails} == {faulty_name}


def test_runtime_that_is_wrong_on_sample_is_no_peer(fakes):
    report = fakes.gate([SAMPLE], a=compute_incorrect_output, b=compute_correct_output)
    assert list_statuses(report) == [("a", 0, "mismatch"), ("b", 0, "pass")]


@pytest.mark.parametrize(
    "behavior",
    [make_raising_behavior(), make_raising_behavior(CrashedError)],
    ids=["error", "crash"],
)
def test_error_at_size_that_peer_runs_fails(fakes, behavior):
    report = fakes.gate(
        [SAMPLE], a=compute_correct_output, b=make_conditional_behavior(is_longer, behavior)
    )
    assert list_statuses(report) == [("a", 0, "pass"), ("b", 0, "error"), ("b", 1, "error")]


@pytest.mark.parametrize("error_type", [UnsupportedError, TimedOutError])
def test_runtime_limit_at_other_sizes_is_caveat(fakes, error_type):
    limited = make_conditional_behavior(
        lambda call: call.n != len(SAMPLE), make_raising_behavior(error_type)
    )
    report = fakes.gate([SAMPLE], a=compute_correct_output, b=limited)
    assert report.exit_code == 0
    assert "axis 0 of x" in report.results[1].warnings[-1]


def test_other_size_without_peer_is_caveat_unless_samples_vary(fakes):
    assert (
        "were not compared" in fakes.gate([SAMPLE], a=compute_correct_output).results[0].warnings[0]
    )
    assert (
        fakes.gate([SAMPLE, generate_floats(5)], a=compute_correct_output).results[0].warnings == []
    )


def test_nans_in_part_of_other_size_are_incomplete(fakes):
    def compute_with_nan_tail(call):
        return np.where(
            np.arange(call.n) < len(SAMPLE), compute_correct_output(call), np.float32("nan")
        )

    assert fakes.gate([SAMPLE], a=compute_with_nan_tail, b=compute_with_nan_tail).exit_code == 3


def test_case_is_rebuilt_at_other_size(tmp_path):
    body = """
        @case(sizes={"n": [4]})
        def mean(n):
            return lambda x: x.sum(0, keepdims=True) / n, (floats(n, 32),)
    """
    write_cases(tmp_path / "cases.py", body)
    axes = "axes = Constant<value=int64[1]{0}>()\n"
    graphs = {
        "mean": axes + "y = ReduceMean(x, axes)",
        "quarter": axes + "s = ReduceSum(x, axes)\n n = Constant<value=float{4}>()\n y = Div(s, n)",
    }
    entries = ['reference = "cases.py"']
    for name, graph in graphs.items():
        write_onnx_text(tmp_path / f"{name}.onnx", graph, "(float[b,32] x) => (float[1,32] y)")
        entries.append(f'[[gate]]\nname = "{name}"\nmodel = "{name}.onnx"')
    (tmp_path / "conformance.toml").write_text("\n".join(entries))
    report = conformance.gate(config=tmp_path / "conformance.toml", out=tmp_path / "out")
    assert {name: report.select_gate(name).exit_code for name in graphs} == {
        "mean": 0,
        "quarter": 1,
    }


def test_other_size_is_compared_under_require(tmp_path):
    body = (
        _BATCH_IS_ONE + "shifted = Sub(gain, activation)\n y = Where(is_one, activation, shifted)"
    )
    model = write_onnx_text(tmp_path / "model.onnx", body)
    reference = write_onnx_text(tmp_path / "reference.onnx", GRAPHS["healthy"])
    options = {"shapes": {"x": [1, 32]}, "require": "cosine>=0.999", "out": tmp_path / "out"}
    assert conformance.gate(model, reference=reference, **options).exit_code == 1


def list_resized(declared_shapes, inputs):
    ports = tuple(Port(name, shape=shape) for name, shape in declared_shapes.items())
    model = BoundModel.from_artifact(Artifact("onnx", Path(), ports))
    return list(iter_resized_inputs(inputs, list_dynamic_axes(model, inputs)))


@pytest.mark.parametrize(
    ("declared_shape", "shape", "first_shape"),
    [(("h", "w"), (8, 8), (16, 32)), (("n", "n"), (8, 8), (16, 16)), ((3, "past"), (3, 0), (3, 2))],
)
def test_first_resized_shape_grows_each_axis_group(declared_shape, shape, first_shape):
    assert (
        list_resized({"x": declared_shape}, {"x": generate_floats(*shape)})[0]["x"].shape
        == first_shape
    )


def test_float_mask_is_not_scaled():
    resized = list_resized({"mask": ("n",)}, {"mask": np.float32([1, 1, 0])})[0]
    assert resized["mask"].tolist() == [1, 1, 0, 1, 1, 0]


def test_truncation_to_padding_tries_another_size(fakes):
    def compute_masked(call):
        if call.n > len(SAMPLE):
            raise StepError("too long")
        return compute_correct_output(call) if call.n > 4 else compute_correct_output(call) * np.nan

    assert fakes.gate([SAMPLE], a=compute_masked, b=compute_masked).exit_code == 0

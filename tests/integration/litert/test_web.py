"""LiteRT.js, in a real browser."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from conformance.errors import StepError, UnsupportedError
from conformance.formats.litert.reader import read_litert
from conformance.formats.litert.workarounds import apply_workarounds
from conformance.report.reproducers import OutputCheck, render_page
from conformance.runtimes.protocol import RuntimeConfig
from tests.integration.litert import examples
from tests.integration.litert.examples import X, build_single_op_model
from tests.integration.litert.model_builder import SubgraphBuilder, build_options
from tests.support.explain import get_culprit_ops, prepare_gate_command, run_and_explain

WASM = "litert-wasm"
WEBGPU = "litert-webgpu"
WEB_RUNTIMES = (WASM, WEBGPU)


@pytest.fixture
def browser_runner(session, tmp_path):
    def run_model(name, model, feed, stages=("run",), signature=None):
        runtime = session.get_runtime(RuntimeConfig(name), None)
        runtime.start()
        artifact = read_litert(model.save(tmp_path)).select_signature(signature)
        return runtime.run(artifact, dict.fromkeys(stages, feed), "a test")

    return run_model


def assert_outputs_equal(execution, expected):
    for outputs in execution.outputs.values():
        assert outputs.keys() == expected.keys()
        for name, array in expected.items():
            np.testing.assert_array_equal(outputs[name], array, strict=True)


@pytest.mark.parametrize("runtime", WEB_RUNTIMES)
def test_selected_signature_matches_ports_by_name(browser_runner, runtime):
    model = examples.build_two_signature_model()
    execution = browser_runner(runtime, model, {"a": X[1], "b": X}, signature="minus")
    assert_outputs_equal(execution, {"rest": X - X[1], "negated": -X})
    assert_outputs_equal(
        browser_runner(runtime, model, {"a": X[2]}, signature="square"), {"out": X[2] ** 2}
    )


def test_quantized_ports_use_dequantized_floats(browser_runner):
    assert_outputs_equal(
        browser_runner(WASM, examples.build_quantized_model(), {"x": X - 1}), {"y": X.T - 1}
    )


def test_state_is_reset_for_each_feed(browser_runner):
    assert_outputs_equal(
        browser_runner(WASM, examples.build_stateful_model(), {"x": X}, ("run", "decoy", "rerun")),
        {"y": X},
    )


def test_integer_scalar_keeps_its_shape(browser_runner):
    x = np.array(7, np.int32)
    assert_outputs_equal(
        browser_runner(WASM, examples.build_negation_model(x), {"x": x}),
        {"y": np.array(-7, np.int32)},
    )


def test_gpu_calls_counts_only_compute_dispatches(browser_runner):
    assert browser_runner(WEBGPU, examples.build_negation_model(), {"x": X}).gpu_calls == 1
    cpu_only_model = build_single_op_model("ZEROS_LIKE")
    assert browser_runner(WEBGPU, cpu_only_model, {"x": X}).gpu_calls == 0


def test_graph_split_between_gpu_and_cpu_runs(browser_runner):
    model = SubgraphBuilder()
    negated = model.op("NEG", [model.input("x", X)], "n", X)
    model.set_outputs(model.op("ADD", [negated, model.op("ZEROS_LIKE", [negated], "z", X)], "y", X))
    execution = browser_runner(WEBGPU, model, {"x": X})
    assert_outputs_equal(execution, {"y": -X})
    assert execution.gpu_calls > 0


@pytest.mark.parametrize("runtime", WEB_RUNTIMES)
def test_prepare_failure_is_an_error(browser_runner, runtime):
    model = build_single_op_model("RESHAPE", X, np.zeros((3, 5), np.float32), np.int32([3, 5]))
    with pytest.raises(StepError, match="failed to prepare") as raised:
        browser_runner(runtime, model, {"x": X})
    assert raised.value.status == "error"


def test_constant_index_gather_loads_only_with_workaround(browser_runner):
    rows = np.int32([3, 0, 3])
    model = build_single_op_model("GATHER", X, X[rows], rows)
    with pytest.raises(StepError, match=r"(?s)object=indices.*Failed to initialize kernel"):
        browser_runner(WEBGPU, model, {"x": X})
    apply_workarounds(model.tree)
    execution = browser_runner(WEBGPU, model, {"x": X})
    assert_outputs_equal(execution, {"y": X[rows]})
    assert execution.gpu_calls


def add_pad(model, x):
    paddings = np.int32([[0, 0]] * (x.ndim - 2) + [[1, 0], [0, 0]])
    operands = [model.input("x", x), model.constant("amounts", paddings)]
    return model.op("PAD", operands, "p", np.pad(x, paddings))


def add_pad_and_reshape(model, x):
    operands = [add_pad(model, x), model.constant("shape", np.int32([1, 2, 3, 3]))]
    return model.op("RESHAPE", operands, "r", np.zeros((1, 2, 3, 3), np.float32))


def add_zero_concatenation(model, x):
    operands = [model.input("x", x), model.constant("zeros", np.zeros_like(x[:, :, :1]))]
    example = np.zeros((1, 2, 3, 3), np.float32)
    return model.op("CONCATENATION", operands, "p", example, build_options("Concatenation", axis=2))


@pytest.mark.parametrize(
    ("add_zeros", "shape"),
    [
        (add_pad, (1, 2, 2, 3)),
        (add_pad_and_reshape, (2, 2, 3)),
        (add_zero_concatenation, (1, 2, 2, 3)),
    ],
)
def test_pool_workaround_includes_zero_padding(browser_runner, add_zeros, shape):
    model = SubgraphBuilder()
    x = X.reshape(shape)
    y = X.sum(0).reshape(1, 1, 1, 3) / 6
    pool_options = build_options(
        "Pool2D", padding=1, strideW=1, strideH=1, filterWidth=3, filterHeight=2
    )
    apply_workarounds(
        model.set_outputs(
            model.op("AVERAGE_POOL_2D", [add_zeros(model, x)], "y", y, pool_options)
        ).tree
    )
    np.testing.assert_allclose(
        browser_runner(WEBGPU, model, {"x": x}).outputs["run"]["y"], y, rtol=1e-5
    )


@pytest.mark.parametrize("shape", [(2, 3), (1, 2, 3), (1, 1, 2, 3)])
def test_integer_constant_workaround_applies_at_any_rank(browser_runner, shape):
    model = SubgraphBuilder()
    x = np.ones(shape, np.int32)
    factors = np.int32([2, 3, 4])
    operands = [model.input("x", x), model.constant("factors", factors)]
    apply_workarounds(
        model.set_outputs(model.op("MUL", operands, "y", x, build_options("Mul"))).tree
    )
    assert_outputs_equal(browser_runner(WEBGPU, model, {"x": x}), {"y": x * factors})


def test_invoke_failure_is_an_error(browser_runner):
    with pytest.raises(StepError, match="gather index out of bounds") as raised:
        browser_runner(WASM, examples.build_out_of_bounds_model(), {"x": X})
    assert raised.value.status == "error"


@pytest.mark.parametrize(("runtime", "op"), [(WASM, "FlexErf"), (WEBGPU, "Homemade")])
def test_flex_and_custom_ops_are_unsupported_by_name(browser_runner, runtime, op):
    model = build_single_op_model("CUSTOM")
    model.tree.operatorCodes[0].customCode = op
    with pytest.raises(UnsupportedError, match=f"Flex or custom ops: {op}"):
        browser_runner(runtime, model, {"x": X})


def test_bool_and_int8_ports_are_unsupported(browser_runner):
    with pytest.raises(UnsupportedError, match="y is bool"):
        browser_runner(WASM, build_single_op_model("LESS", X, X > 0, X), {"x": X})
    with pytest.raises(UnsupportedError, match="x is int8"):
        browser_runner(WASM, examples.build_quantized_model(np.int8), {"x": X})


def test_input_resize_is_unsupported(browser_runner):
    model = examples.build_negation_model(X[:1], shapeSignature=[-1, 3])
    assert_outputs_equal(browser_runner(WASM, model, {"x": X[:1]}), {"y": -X[:1]})
    with pytest.raises(UnsupportedError, match=r"cannot resize an input: x is \[4, 3\]"):
        browser_runner(WASM, model, {"x": X})


def test_data_dependent_output_shape_is_unsupported(browser_runner):
    model = SubgraphBuilder()
    multiples = np.int32([2, 1])
    operands = [model.input("x", X), model.input("t", multiples)]
    model.set_outputs(model.op("TILE", operands, "y", X[:1, :1], shapeSignature=[-1, -1]))
    with pytest.raises(UnsupportedError, match="cannot resize an output"):
        browser_runner(WASM, model, {"x": X, "t": multiples})


def test_gate_passes_wasm_and_fails_faulty_webgpu(cli, tmp_path):
    np.savez(tmp_path / "inputs.npz", x=np.ones(4, np.float32))
    np.savez(tmp_path / "expected.npz", y=np.float32([2, 3, 4, 5]))
    oracle_options = ["--inputs", "inputs.npz", "--expected", "expected.npz"]
    model = examples.build_constant_vector_model().save(tmp_path)
    outcome = cli("gate", model, *oracle_options, "--runtimes", ",".join(WEB_RUNTIMES))
    assert outcome.get_statuses() == {WASM: "pass", WEBGPU: "mismatch"}
    assert outcome.get_result(runtime=WASM)["versions"]["@litertjs/core"]


@pytest.mark.slow
def test_explain_splits_only_at_supported_dtypes(cli, tmp_path):
    x = np.float32([1, -1, 2, -2])
    factors = np.float32([2, 3, 4, 5])
    model = SubgraphBuilder()
    input_index = model.input("x", x)
    negated = model.op("NEG", [input_index], "n", x)
    magnitude = model.op(
        "SELECT",
        [model.op("LESS", [input_index, negated], "b", x > 0), negated, input_index],
        "s",
        x,
    )
    model.set_outputs(model.op("MUL", [model.constant("c", factors), magnitude], "y", x))
    gate = prepare_gate_command(tmp_path, model.save(tmp_path), {"x": x}, {"y": factors * abs(x)})
    outcome = run_and_explain(cli, *gate, "--runtimes", WEBGPU)
    assert get_culprit_ops(outcome, WEBGPU) == ["MUL"]
    assert "goes away" not in outcome.out


def test_format_registry_does_not_import_schema():
    code = "import sys, conformance.formats.registry; sys.exit('ai_edge_litert' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(
    ("runtime", "build_model", "inputs", "expected", "verdict"),
    [
        (WASM, examples.build_quantized_model, X, X.T, "right"),
        (WASM, examples.build_out_of_bounds_model, X, X[:1], "raised"),
    ],
    ids=["right", "raised"],
)
def test_reproducer_page_runs_from_disk(
    session, tmp_path, runtime, build_model, inputs, expected, verdict
):
    browser = session.get_runtime(RuntimeConfig(runtime), None)
    library = browser.library
    model = read_litert(build_model().save(tmp_path))
    diagnosis = SimpleNamespace(title="A test", graph=[], environment=[], init_script=None)
    request = library.build_request(model, {"run": {"x": inputs}})
    checks = {"y": OutputCheck(expected, 0, 0)}
    html = render_page(
        diagnosis, library.get_options(), library.get_standalone_files(), model, request, checks
    )
    (tmp_path / "page.html").write_text(html)
    assert browser.run_reproducer(tmp_path / "page.html") == verdict

"""Quantized LiteRT models: our own, and those of TensorFlow's converter."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

from conformance.formats.litert.flatbuffer import read_flatbuffer
from conformance.formats.litert.quantizer import quantize_weights
from conformance.formats.litert.reader import read_litert
from conformance.formats.litert.rewrites import REWRITE_REGISTRY
from conformance.toolchains.installers.environments import ensure_managed_python
from tests.integration.litert.model_builder import SubgraphBuilder, build_options
from tests.integration.litert.test_explain import assert_nodes_match_model, run_model
from tests.support.cli import write_cases
from tests.support.explain import (
    REPORT_PATH,
    build_gate_command,
    prepare_gate_command,
    run_and_explain,
)

slow = pytest.mark.slow
RNG = np.random.default_rng(0)
X = RNG.normal(size=(2, 64)).astype(np.float32)
W, V = RNG.normal(0.05, 0.1, (2, 64, 64)).astype(np.float32)
UINT8_CLASS = "uint8-weights"
# The expected weight class and arithmetic class for each quantization mode.
EXPECTED_CLASSES = {
    "float32": (None, None),
    "float16": ("float16-weights", None),
    "dynamic-range": (UINT8_CLASS, UINT8_CLASS),
    "int8": (UINT8_CLASS, UINT8_CLASS),
    "int16": (UINT8_CLASS, UINT8_CLASS),
}


def build_two_layer_model(second=V, names=("w", "h")):
    model = SubgraphBuilder()
    hidden = model.dense(model.input("x", X), model.constant(names[0], W), names[1], X)
    return model.set_outputs(model.dense(hidden, model.constant("v", second), "y", X))


def get_precision_classes(path):
    (port,) = read_litert(path).outputs
    return port.weights_class, port.arithmetic_class


@pytest.mark.parametrize(
    ("dtype", "compression", "max_error"), [("float16", 2, 1e-3), ("uint8", 4, 2e-2)]
)
def test_quantizer_converts_only_weights(tmp_path, dtype, compression, max_error):
    path = build_two_layer_model().save(tmp_path)
    expected = X @ W.T @ V.T
    assert quantize_weights(read_litert(path), dtype) == 2
    assert path.stat().st_size < 3000 + 2 * W.nbytes / compression
    weights_class, arithmetic_class = get_precision_classes(path)
    assert weights_class == f"{dtype}-weights"
    assert arithmetic_class is None
    assert (
        1e-5
        < abs(run_model(path, {"x": X})["y"] - expected).max() / abs(expected).max()
        < max_error
    )


@pytest.mark.parametrize(
    "names",
    [
        ("eqn1/mul/a.py/3/4.Mul;eqn2/fft/a.py/3/5.MatMul", "h"),
        ("arith.constant", "eqn2/fft/a.py/3/5.MatMul"),
    ],
)
def test_quantizer_skips_fourier_tables(tmp_path, names):
    path = build_two_layer_model(names=names).save(tmp_path)
    assert quantize_weights(read_litert(path), "uint8") == 1
    assert list(REWRITE_REGISTRY.get_quantized_weights(read_flatbuffer(path))) == ["v/uint8"]


def test_quantizer_preserves_shared_buffers(tmp_path):
    model = build_two_layer_model()
    first, second = (tensor for tensor in model.graph.tensors if tensor.buffer)
    second.buffer = first.buffer
    path = model.save(tmp_path)
    assert quantize_weights(read_litert(path), "uint8") == 1
    assert path.stat().st_size < 3000 + W.size
    np.testing.assert_allclose(run_model(path, {"x": X})["y"], X @ W.T @ W.T, atol=0.1)


def test_strict_verify_rejects_quantized_model_gated_only_on_interpreter(cli, tmp_path):
    path = build_two_layer_model().save(tmp_path)
    quantize_weights(read_litert(path), "uint8")
    assert cli(*prepare_gate_command(tmp_path, path, {"x": X}, {"y": X @ W.T @ V.T})).code == 0
    verified = cli("verify", path, "--report", REPORT_PATH, "--strict")
    assert verified.code == 1
    assert "Only litert ran this quantized model" in verified.out


def test_explain_finds_degraded_weight_and_fix_restores_it(cli, tmp_path):
    model = build_two_layer_model()
    x = X.copy()
    outlier_weight = W.copy()
    # The outliers determine the quantization scales, but are multiplied only by zeros.
    x[:, 0] = 0
    outlier_weight[:, 0] = 90
    model.tree.buffers[1].data = np.frombuffer(outlier_weight.tobytes(), np.uint8)
    original = model.save(tmp_path, "float.tflite")
    path = model.save(tmp_path)
    quantize_weights(read_litert(path), "uint8")
    outcome = run_and_explain(
        cli, *prepare_gate_command(tmp_path, path, {"x": x}, {"y": x @ W.T @ V.T})
    )
    (culprit,) = outcome.get_result()["culprits"]
    assert culprit["node"] == "w/uint8"
    assert culprit["blame"] == f"quantisation ({UINT8_CLASS})"
    assert "conformance fix" in outcome.out
    fix_outcome = cli(
        "fix", REPORT_PATH, "--dir", "fixed", "--out", "again", "--float-model", original
    )
    assert fix_outcome.code == 0, fix_outcome.out + fix_outcome.err
    assert list(
        REWRITE_REGISTRY.get_quantized_weights(read_flatbuffer(tmp_path / "fixed" / path.name))
    ) == ["v/uint8"]


@slow
@pytest.mark.parametrize("dtype", ["float16", "uint8"])
def test_quantized_model_passes_in_browser(cli, tmp_path, dtype):
    model = SubgraphBuilder()
    relu = build_options("FullyConnected", fusedActivationFunction=1)
    operands = [model.input("x", X), model.constant("w", W), model.constant("b", X[0])]
    path = model.set_outputs(model.op("FULLY_CONNECTED", operands, "y", X, relu)).save(tmp_path)
    assert quantize_weights(read_litert(path), dtype) == 1
    gate = prepare_gate_command(tmp_path, path, {"x": X}, {"y": np.maximum(X @ W.T + X[0], 0)})
    assert cli(*gate, "--runtimes", "litert-wasm,litert-webgpu").code == 0


@slow
@pytest.mark.parametrize(("target", "dtype"), [("litert", "uint8"), ("litert-jax2tf", "float16")])
def test_quantized_export_passes_gate(cli, tmp_path, target, dtype):
    body = """
    @case
    def looped():
        w = np.random.default_rng(0).normal(0, 0.1, (64, 64)).astype("float32")
        return lambda x: jax.lax.fori_loop(0, 3, lambda _, h: jnp.tanh(h @ w), x), (floats(2, 64),)
    """
    cases = write_cases(tmp_path / "cases.py", body)
    export_outcome = cli("export", cases, "--to", target, "--quantize", dtype, "--dir", "made")
    assert export_outcome.code == 0, export_outcome.out + export_outcome.err
    path = tmp_path / "made" / "model.tflite"
    weights_class, arithmetic_class = get_precision_classes(path)
    assert weights_class == f"{dtype}-weights"
    assert arithmetic_class is None
    assert cli(*build_gate_command(path, path.parent)).code == 0


@pytest.fixture(scope="module")
def converted_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("converted")
    script_directory = Path(__file__).parent
    python = ensure_managed_python("current", (), print)
    subprocess.run([python, script_directory / "convert_networks.py", directory], check=True)
    return directory


@slow
@pytest.mark.parametrize("kind", EXPECTED_CLASSES)
def test_converter_quantized_model_passes_gate_and_extraction(
    cli, converted_directory, tmp_path, kind
):
    path = converted_directory / f"{kind}.tflite"
    assert get_precision_classes(path) == EXPECTED_CLASSES[kind]
    assert cli(*build_gate_command(path, converted_directory)).code == 0
    inputs = ["--inputs", converted_directory / "inputs.npz"]
    if kind != "float32":
        assert (
            cli("gate", path, "--reference", converted_directory / "float32.tflite", *inputs).code
            == 0
        )
    model = SubgraphBuilder()
    model.tree = read_flatbuffer(path)
    assert_nodes_match_model(model, tmp_path, dict(np.load(inputs[1])))


@slow
@pytest.mark.parametrize("kind", list(EXPECTED_CLASSES)[1:])
def test_explain_does_not_blame_quantization_for_corrupt_weight(
    cli, converted_directory, tmp_path, kind
):
    tree = read_flatbuffer(converted_directory / f"{kind}.tflite")
    name, stored = max(
        REWRITE_REGISTRY.get_quantized_weights(tree).items(), key=lambda pair: pair[1].size
    )
    corrupt_model = REWRITE_REGISTRY.replace_stored_values(tree, {name: np.roll(stored, 1, axis=1)})
    path = tmp_path / "wrong.tflite"
    REWRITE_REGISTRY.write(corrupt_model, path)
    outcome = run_and_explain(cli, *build_gate_command(path, converted_directory))
    assert not outcome.get_result()["culprits"]
    assert "the conversion or the expected outputs are at fault" in outcome.out

"""List, replace and restore quantized ONNX weights, as real quantizers write them."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

from conformance.formats.onnx.quantizer import quantize_model
from conformance.formats.onnx.reader import read_onnx
from conformance.formats.onnx.rewrites.registry import REWRITE_REGISTRY
from conformance.formats.onnx.rewrites.weights import store_as_float
from conformance.graph.rewrites import ObservedValues
from tests.integration.rewrites.onnx_strategies import (
    parse_model,
    run_model,
    save_and_load,
    write_and_check,
)

RNG = np.random.default_rng(0)
SHAPES = {"table": (40, 32), "square": (32, 32), "twin": (32, 32), "last": (8, 32)}
WEIGHTS = {
    name: RNG.normal(size=shape).astype(np.float32) / 4
    for name, shape in (SHAPES | {"kernel": (3, 2, 3, 3), "bias": (8,)}).items()
}
FEED = {"ids": np.arange(40), "image": RNG.normal(size=(1, 2, 6, 6)).astype(np.float32)}
MODEL_TEXT = """
    g (int64[n] ids, float[1,2,6,6] image) => (float[n,8] y, float[1,3,4,4] z) {
        rows = Gather(table, ids)
        t = Tanh(rows)
        a = MatMul(t, square)
        b = MatMul(t, twin)
        c = Mul(a, b)
        y = Gemm <transB = 1> (c, last, bias)
        z = Conv(image, kernel)
    }
"""


def build_float_model():
    model = parse_model(MODEL_TEXT, 21)
    model.graph.initializer.extend(numpy_helper.from_array(x, n) for n, x in WEIGHTS.items())
    return model


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self._feeds = iter([FEED])

    def get_next(self):
        return next(self._feeds, None)


def make_builtin_quantizer(dtype):
    return lambda path: quantize_model(read_onnx(path), dtype)


def make_dynamic_quantizer(**options):
    return lambda path: quantization.quantize_dynamic(path, path, **options)


def quantize_dynamic_and_fuse(path):
    make_dynamic_quantizer()(path)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(path.read_bytes(), options)


def make_qdq_quantizer(**options):
    return lambda path: quantization.quantize_static(path, path, Calibration(), **options)


def quantize_to_four_bits(path):
    quantizer = MatMulNBitsQuantizer(onnx.load(path), block_size=16)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


# Per quantizer: the function, the number of weights that it quantizes, and whether restoring them
# all gives the float model.
QUANTIZERS = {
    "uint8": (make_builtin_quantizer("uint8"), 5, True),
    "float16": (make_builtin_quantizer("float16"), 5, True),
    "dynamic": (make_dynamic_quantizer(), 5, True),
    "dynamic by channel": (
        make_dynamic_quantizer(per_channel=True, weight_type=quantization.QuantType.QUInt8),
        5,
        True,
    ),
    "dynamic and fused": (quantize_dynamic_and_fuse, 5, True),
    "qdq": (make_qdq_quantizer(), 5, False),
    "qdq in four bits": (
        make_qdq_quantizer(per_channel=True, weight_type=quantization.QuantType.QInt4),
        5,
        False,
    ),
    "MatMulNBits": (quantize_to_four_bits, 2, True),
}


@pytest.fixture(scope="module", params=QUANTIZERS)
def quantized(request, tmp_path_factory):
    quantize, *expectations = QUANTIZERS[request.param]
    path = tmp_path_factory.mktemp("quantized") / "model.onnx"
    onnx.save(build_float_model(), path)
    quantize(path)
    return REWRITE_REGISTRY.read(read_onnx(path)), *expectations


def compute_outputs(model, directory):
    return np.concatenate(
        [array.ravel() for array in run_model(write_and_check(model, directory), FEED)]
    )


def load_originals(directory):
    return ObservedValues(
        originals=REWRITE_REGISTRY.list_float_weights(
            save_and_load(build_float_model(), directory)
        )[::-1]
    )


def test_quantized_weights_exclude_other_constants(quantized):
    model, weight_count, _ = quantized
    weights = REWRITE_REGISTRY.get_quantized_weights(model).values()
    assert len(weights) == weight_count
    assert {array.size for array in weights} <= {WEIGHTS[name].size for name in (*SHAPES, "kernel")}
    assert {array.dtype.name for array in weights} <= {"int8", "uint8", "float16"}


def test_replacing_stored_values_changes_only_named_weight(quantized, tmp_path):
    model = quantized[0]
    weights = REWRITE_REGISTRY.get_quantized_weights(model)
    before = compute_outputs(model, tmp_path)
    np.testing.assert_array_equal(
        compute_outputs(REWRITE_REGISTRY.replace_stored_values(model, weights), tmp_path), before
    )
    for name, array in weights.items():
        modified = REWRITE_REGISTRY.replace_stored_values(model, {name: array[::-1]})
        np.testing.assert_equal(
            REWRITE_REGISTRY.get_quantized_weights(modified), weights | {name: array[::-1]}
        )
        assert (compute_outputs(modified, tmp_path) != before).any()
    np.testing.assert_equal(REWRITE_REGISTRY.get_quantized_weights(model), weights)


def test_restore_leaves_other_weights_quantized(quantized, tmp_path):
    weights = REWRITE_REGISTRY.get_quantized_weights(quantized[0])
    for name in weights:
        result = REWRITE_REGISTRY.restore.apply(quantized[0], [name], load_originals(tmp_path))
        assert result.nodes == (name,)
        remaining = REWRITE_REGISTRY.get_quantized_weights(
            save_and_load(write_and_check(result.model, tmp_path), tmp_path)
        )
        np.testing.assert_equal(remaining, {k: v for k, v in weights.items() if k != name})


def test_restore_of_all_weights_gives_float_model(quantized, tmp_path):
    model, weight_count, is_float = quantized
    result = REWRITE_REGISTRY.restore.apply(model, None, load_originals(tmp_path))
    assert len(result.nodes) == weight_count
    stored_bytes = [
        array.tobytes()
        for x in REWRITE_REGISTRY.list_float_weights(result.model)
        for array in (x, x.T)
    ]
    for name in (*SHAPES, "kernel"):
        assert WEIGHTS[name].tobytes() in stored_bytes, name
    if is_float:
        expected = compute_outputs(save_and_load(build_float_model(), tmp_path), tmp_path)
        np.testing.assert_allclose(compute_outputs(result.model, tmp_path), expected, atol=1e-5)


def test_restore_ignores_unrelated_originals(quantized):
    unrelated_weights = ObservedValues(originals=[-array for array in WEIGHTS.values()])
    assert REWRITE_REGISTRY.restore.apply(quantized[0], None, unrelated_weights).nodes == ()


def test_store_as_float_preserves_outputs(quantized, tmp_path):
    model = store_as_float.apply(quantized[0], None, ObservedValues()).model
    assert REWRITE_REGISTRY.get_quantized_weights(model) == {}
    # Activations are no longer rounded to eight bits.
    before = compute_outputs(quantized[0], tmp_path)
    assert abs(compute_outputs(model, tmp_path) - before).max() < 0.03 * abs(before).max()


def test_store_as_float_changes_only_named_node(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(build_float_model(), path)
    quantize_model(read_onnx(path), "uint8")
    result = store_as_float.apply(REWRITE_REGISTRY.read(read_onnx(path)), ["b"], ObservedValues())
    remaining = {
        name.split("/")[0] for name in REWRITE_REGISTRY.get_quantized_weights(result.model)
    }
    assert result.nodes == ("b",)
    assert remaining == {"table", "square", "last", "kernel"}


def test_restore_distinguishes_same_name_in_two_functions(tmp_path):
    function = """<domain: "local", opset_import: ["": 18]> {} (a) => (b)
        {{ w = Constant <value = float[2,2] {{ {} }}> () b = MatMul(a, w) }}"""
    original = parse_model(
        "g (float[1,2] x) => (float[1,2] y) { t = local.f(x) y = local.h(t) }"
        + function.format("f", "0.1, 0.2, 0.3, 0.7")
        + function.format("h", "-0.9, 0.3, 0.6, 0.1")
    )
    observed_values = ObservedValues(
        originals=REWRITE_REGISTRY.list_float_weights(save_and_load(original, tmp_path))
    )
    path = tmp_path / "model.onnx"
    onnx.save(original, path)
    quantize_model(read_onnx(path), "float16")
    result = REWRITE_REGISTRY.restore.apply(
        REWRITE_REGISTRY.read(read_onnx(path)), None, observed_values
    )
    restored = write_and_check(result.model, tmp_path)
    feed = {"x": np.float32([[1, 2]])}
    assert len(set(result.nodes)) == 2
    assert {f.node[0].attribute[0].t.data_type for f in restored.functions} == {TensorProto.FLOAT}
    np.testing.assert_array_equal(run_model(restored, feed), run_model(original, feed))

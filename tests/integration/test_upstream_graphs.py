"""Upstream faults that no stock exporter reaches from JAX, in graphs that are written op by op.

A test that fails here may mean that a new release has fixed the fault.
"""

import numpy as np
import pytest

from conformance.errors import StepError
from conformance.formats.litert.reader import read_litert
from conformance.runtimes.protocol import RuntimeConfig
from tests.integration.litert.model_builder import SubgraphBuilder, build_options
from tests.integration.rewrites import tfjs_programs
from tests.integration.rewrites.tfjs_generators import RandomSampler
from tests.integration.rewrites.tfjs_harness import run_model
from tests.integration.rewrites.tfjs_samples import (
    DYNAMIC,
    DYNAMIC_SIZES,
    ModelBuilder,
    ModelInput,
    NodeSample,
)

pytestmark = pytest.mark.slow

X = np.float32([[1, 2], [3, 4]])


def build_input(array, sizes=None):
    return ModelInput(sizes or list(array.shape), [array] * len(DYNAMIC_SIZES))


def run_node(session, runtime, sample):
    builder = ModelBuilder()
    builder.add("y", sample)
    return run_model(session, builder.model, runtime, builder.feeds[0])[0]["y"]


def matches_numpy(session, program, program_count=1):
    """Return whether tfjs matches NumPy on `program_count` random instances of `program`."""
    sampler = RandomSampler(0, 100)
    builder = ModelBuilder()
    expected_outputs = {}
    for program_index in range(program_count):
        for output_index, (tensor, get_expected) in enumerate(
            program(sampler, builder, f"p{program_index}")
        ):
            key = builder.node(f"result{program_index}_{output_index}", "Identity", tensor)
            builder.outputs[key] = key
            expected_outputs[key] = get_expected(0)
    (outputs,) = run_model(session, builder.model, "node-cpu", builder.feeds[0])
    return all(np.allclose(outputs[key], expected) for key, expected in expected_outputs.items())


def test_tfjs_fails_to_load_function_without_arguments(session):
    with pytest.raises(StepError, match="reading 'forEach'"):
        matches_numpy(session, tfjs_programs.generate_branch_without_arguments)


def test_tfjs_function_loses_indirect_results(session):
    with pytest.raises(StepError, match="Cannot compute the outputs"):
        matches_numpy(session, tfjs_programs.generate_branch_with_indirect_results)


def test_tfjs_function_confuses_top_k_outputs(session):
    assert not matches_numpy(session, tfjs_programs.generate_top_k_branch)


def test_tfjs_loop_disposes_list_items(session):
    with pytest.raises(StepError, match=r"disposed|reading 'backend'"):
        matches_numpy(session, tfjs_programs.generate_scan_loop, program_count=6)


@pytest.mark.parametrize("rows", [2, DYNAMIC])
def test_tfjs_ensure_shape_throws(session, rows):
    shape = {"shape": {"dim": [{"size": str(size)} for size in (rows, 2)]}}
    with pytest.raises(StepError, match="reading 'split'"):
        run_node(
            session,
            "node-cpu",
            NodeSample("EnsureShape", [build_input(X, [rows, 2])], {"shape": shape}),
        )


@pytest.mark.parametrize("flag", ["transpose_a", "transpose_b", None])
def test_wasm_transposed_matmul_misapplies_bias(session, flag):
    attributes = {key: key == flag for key in ("transpose_a", "transpose_b")}
    attributes |= {"fused_ops": ["BiasAdd"], "num_args": 1}
    sample = NodeSample("_FusedMatMul", [build_input(X), X, [100.0, 200.0]], attributes)
    cpu_output, wasm_output = (
        run_node(session, name, sample) for name in ("node-cpu", "node-wasm")
    )
    assert np.array_equal(wasm_output, cpu_output) == (flag is None)


@pytest.mark.parametrize(("rows", "index_count"), [(1, 3), (2, 1), (2, 2), (2, 3), (3, 2), (3, 3)])
def test_wasm_gather_mixes_batches(session, rows, index_count):
    table = np.arange(rows * 8, dtype=np.float32).reshape(rows, 8)
    indices = np.arange(rows * index_count, dtype=np.int32).reshape(rows, index_count) % 8
    sample = NodeSample(
        "GatherV2", [build_input(table), build_input(indices), 1], {"batch_dims": 1}
    )
    expected = np.take_along_axis(table, indices, 1)
    assert np.array_equal(run_node(session, "node-cpu", sample), expected)
    assert np.array_equal(run_node(session, "node-wasm", sample), expected) == (
        rows in (1, index_count)
    )


def test_wasm_cast_to_bool_keeps_only_low_byte(session):
    sample = NodeSample("Cast", [build_input(np.int32([0, 255, 256]))], {"DstT": np.dtype(bool)})
    assert (run_node(session, "node-cpu", sample) != 0).tolist() == [False, True, True]
    assert (run_node(session, "node-wasm", sample) != 0).tolist() == [False, True, False]


def test_webgpu_add_n_exceeds_buffer_limit(session):
    def run_add_n(operand_count):
        operands = [build_input(np.ones(1000, np.float32)) for _ in range(operand_count)]
        return run_node(session, "tfjs-webgpu", NodeSample("AddN", operands, {"N": operand_count}))

    assert (run_add_n(7) == 7).all()
    with pytest.raises(StepError, match=r"storage buffers \(9\)"):
        run_add_n(8)


def run_on_litert_webgpu(session, directory, model, x):
    runtime = session.get_runtime(RuntimeConfig("litert-webgpu"), None)
    runtime.start()
    execution = runtime.run(read_litert(model.save(directory)), {"run": {"x": x}}, "a test")
    return execution.outputs["run"]["y"]


def multiply_ones(session, directory, shape, factors):
    model = SubgraphBuilder()
    x = np.ones(shape, np.int32)
    operands = [model.input("x", x), model.constant("factors", np.int32(factors))]
    model.set_outputs(model.op("MUL", operands, "y", x, build_options("Mul")))
    return run_on_litert_webgpu(session, directory, model, x).ravel().tolist()


def test_litert_broadcasts_int_vector_along_wrong_axis(session, tmp_path):
    assert multiply_ones(session, tmp_path, (2, 3), [[2, 3, 4]]) == [2, 3, 4, 2, 3, 4]
    assert multiply_ones(session, tmp_path, (2, 3), [2, 3, 4]) == [2, 2, 2, 3, 3, 3]


def test_litert_int_vector_shader_fails_at_rank_4(session, tmp_path):
    assert multiply_ones(session, tmp_path, (1, 1, 2, 3), [[[[2, 3, 4]]]]) == [2, 3, 4, 2, 3, 4]
    with pytest.raises(StepError, match="unable to parse expression"):
        multiply_ones(session, tmp_path, (1, 1, 2, 3), [2, 3, 4])


ROWS = np.arange(16, dtype=np.float32).reshape(2, 8)
INT8_IDENTITY = np.eye(8, dtype=np.int8)
BIAS = np.full(8, 100, np.float32)


def run_int8_matmul(session, directory, scales, version):
    """Compute `ROWS * scales + BIAS` on WebGPU, as a matmul with a diagonal int8 matrix."""
    model = SubgraphBuilder()
    stored = model.constant("stored", INT8_IDENTITY, scale=1.0)
    quantization = model.graph.tensors[stored].quantization
    quantization.scale = scales
    quantization.zeroPoint = [0] * len(scales)
    weight = model.op(
        "DEQUANTIZE", [stored], "weight", INT8_IDENTITY.astype(np.float32), version=version
    )
    operands = [model.input("x", ROWS), weight, model.constant("bias", BIAS)]
    model.set_outputs(
        model.op("FULLY_CONNECTED", operands, "y", ROWS, build_options("FullyConnected"))
    )
    return run_on_litert_webgpu(session, directory, model, ROWS)


@pytest.mark.parametrize("scales", [[1.0], np.linspace(1, 2, 8).tolist()], ids=len)
def test_litert_int8_matmul_drops_bias(session, tmp_path, scales):
    result = run_int8_matmul(session, tmp_path, scales, version=5)
    np.testing.assert_allclose(result, ROWS * scales, atol=0.5)


@pytest.mark.parametrize("scales", [[1.0], np.linspace(1, 2, 8).tolist()], ids=len)
def test_litert_int8_matmul_rejects_dequantize_version_2(session, tmp_path, scales):
    with pytest.raises(StepError, match="Shape mismatch"):
        run_int8_matmul(session, tmp_path, scales, version=2)

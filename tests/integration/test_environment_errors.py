"""A limitation of a device, runtime or release is reported as such, not as a model failure."""

import shutil

import numpy as np
import onnx
import pytest
from onnx import helper

from conformance.config.runtime_matrix import build_default_config
from conformance.errors import (
    LacksFeatureError,
    OutOfMemoryError,
    StepError,
    UnsupportedError,
    UsageError,
)
from conformance.formats.models import read_model
from conformance.runtimes.browser import classify_renderer
from conformance.toolchains.installers import npm
from tests.support.cli import COMMAND, DATA, SCRIPTS, run_conformance
from tests.support.models import (
    gate_in_session,
    generate_floats,
    get_sample_arguments,
    make_placeholder,
    make_tfjs_node,
    write_square_model,
    write_tfjs,
)

ONNX_RUNTIMES = ["onnxruntime", "ort-web-wasm", "ort-web-webgpu"]


def write_single_op_model(directory, op, x, *constants, **attributes):
    dtype = helper.np_dtype_to_tensor_dtype(x.dtype)
    weights = [
        onnx.numpy_helper.from_array(array, f"w{index}") for index, array in enumerate(constants)
    ]
    graph = helper.make_graph(
        [helper.make_node(op, ["x", *(weight.name for weight in weights)], ["y"], **attributes)],
        op,
        [helper.make_tensor_value_info("x", dtype, x.shape)],
        [helper.make_tensor_value_info("y", dtype, None)],
        weights,
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(model, directory / "model.onnx")
    return directory / "model.onnx"


def capture_step_error(session, name, model, feed):
    toolchain = session.get_toolchain("current") if name == "onnxruntime" else None
    with pytest.raises(StepError) as caught:
        session.get_runtime(build_default_config(name, session.settings), toolchain).run(
            read_model(model), {"run": feed}, "a test"
        )
    return caught.value


def test_missing_f16_feature_affects_only_f16_models(session, tmp_path):
    directory = DATA / "faults/f16_on_webgpu"
    name = "ort-web-webgpu"
    error = capture_step_error(
        session, name, directory / "model.onnx", dict(np.load(directory / "inputs.npz"))
    )
    assert type(error) is LacksFeatureError
    assert error.stage == "run"
    assert error.former_status == "error"
    assert "this device lacks shader-f16" in str(error)
    assert "requires f16 but the device does not support it" in str(error)
    assert session.machine.pool.get_or_create_worker("browser swiftshader", None).is_running
    x = generate_floats(4).astype(np.float16)
    result = gate_in_session(
        session, write_single_op_model(tmp_path, "Identity", x), {"x": x}, {"y": x}, [name]
    )[name]
    assert result.status == "pass"


@pytest.mark.parametrize(
    ("op", "dtype", "former_statuses"),
    [
        ("Nonesuch", "float32", [None, None, None]),
        ("Erf", "float64", [None, None, "error"]),
        ("Sin", "int32", [None, "error", "error"]),
    ],
    ids=["op", "kernel", "dtype"],
)
def test_missing_onnxruntime_support_is_unsupported_on_all_runtimes(
    session, tmp_path, op, dtype, former_statuses
):
    x = np.ones(4, dtype)
    errors = [
        capture_step_error(session, name, write_single_op_model(tmp_path, op, x), {"x": x})
        for name in ONNX_RUNTIMES
    ]
    assert [type(error) for error in errors] == [UnsupportedError] * 3
    assert [error.former_status for error in errors] == former_statuses
    for error in errors:
        assert op in str(error)


def test_invalid_attribute_has_same_status_on_native_and_web(session, tmp_path):
    x = generate_floats(1, 1, 2, 2, 2, 2)
    model = write_single_op_model(tmp_path, "MaxPool", x, kernel_shape=[1] * 4)
    native_error, web_error = (
        capture_step_error(session, name, model, {"x": x}) for name in ONNX_RUNTIMES[:2]
    )
    assert native_error.status == "error"
    assert web_error.status == "error"
    assert web_error.former_status == "unsupported"


@pytest.mark.parametrize("name", ["tfjs-wasm", "node-wasm"])
def test_tfjs_kernel_without_dtype_is_unsupported(session, tmp_path, name):
    window = {"list": {"i": ["1", "2", "2", "1"]}}
    pool = make_tfjs_node(
        "y", "MaxPool", "x", ksize=window, strides=window, padding={"s": "VkFMSUQ="}
    )
    model = write_tfjs(tmp_path, [make_placeholder("x", [1, 4, 4, 1], "DT_INT32"), pool])
    error = capture_step_error(session, name, model, {"x": np.ones((1, 4, 4, 1), np.int32)})
    assert type(error) is UnsupportedError
    assert error.former_status == "error"


@pytest.mark.parametrize("name", ["tfjs-cpu", "node-cpu"])
def test_tfjs_allocation_failure_is_out_of_memory(session, tmp_path, name):
    nodes = [make_placeholder("x", [1, 1]), make_tfjs_node("y", "Tile", "x", "times")]
    model = write_tfjs(tmp_path, nodes, weights={"times": np.array([1 << 20] * 2, np.int32)})
    assert (
        type(capture_step_error(session, name, model, {"x": generate_floats(1, 1)}))
        is OutOfMemoryError
    )


def test_onnxruntime_web_allocation_failure_is_out_of_memory(session, tmp_path):
    x = generate_floats(1, 1)
    model = write_single_op_model(tmp_path, "Tile", x, np.array([1023, 1 << 20]))
    assert type(capture_step_error(session, "ort-web-wasm", model, {"x": x})) is OutOfMemoryError


@pytest.mark.parametrize(
    "version", ["3.2.0", pytest.param(npm.MIN_VERSIONS["tfjs"], marks=pytest.mark.slow)]
)
def test_old_tfjs_release_passes_on_available_backends(cli, tmp_path, version):
    x = generate_floats(2000)
    np.savez(tmp_path / "x.npz", x=x)
    np.savez(tmp_path / "y.npz", y=x * x)
    runtimes = ["tfjs-cpu", "tfjs-webgl", "tfjs-wasm", "node-cpu", "node-wasm"]
    arguments = [write_square_model(tmp_path / "model"), "--inputs", "x.npz", "--expected", "y.npz"]
    outcome = cli("gate", *arguments, "--tfjs-version", version, "--runtimes", ",".join(runtimes))
    assert outcome.get_statuses() == dict.fromkeys(runtimes, "pass")
    assert {result["versions"]["tfjs"] for result in outcome.list_results()} == {version}


def test_unsupported_tfjs_release_is_rejected_before_install(cli, tmp_path):
    cache = tmp_path / "cache"
    options = ["--tfjs-version", "1.6.1", "--runtimes", "node-cpu"]
    outcome = cli("gate", *get_sample_arguments("conv"), *options, env={"CONFORMANCE_CACHE": cache})
    outcome.assert_refused("tfjs 1.6.1", npm.MIN_VERSIONS["tfjs"])
    assert not list(cache.glob("tfjs*"))


def test_unused_init_script_warns(cli, tmp_path):
    x = generate_floats(4)
    np.savez(tmp_path / "x.npz", x=x)
    np.savez(tmp_path / "y.npz", y=-x)
    arguments = [
        write_single_op_model(tmp_path, "Neg", x),
        "--inputs",
        "x.npz",
        "--expected",
        "y.npz",
    ]
    outcome = cli("gate", *arguments, "--init-script", SCRIPTS / "throws.js")
    assert outcome.code == 0
    assert "warning: --init-script applies to tfjs runtimes" in outcome.err


def test_pytest_invalidates_verdict_in_configured_directory(tmp_path):
    (tmp_path / "conformance.toml").write_text('out = "chosen"')
    (tmp_path / "chosen").mkdir()
    shutil.copyfile(DATA / "formats/1/folder/report.json", tmp_path / "chosen/report.json")
    command = COMMAND.with_name("pytest")
    assert run_conformance(tmp_path, "--conformance", "--nonesuch", command=command).code == 4
    assert '"verdict": "incomplete"' in (tmp_path / "chosen/report.json").read_text()


def test_unpublished_npm_release_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setenv("CONFORMANCE_CACHE", str(tmp_path))
    with pytest.raises(UsageError, match="npm has no tfjs"):
        npm.ensure_node_modules("tfjs", "4.99.0", print)


@pytest.mark.parametrize(
    ("renderer", "driver"),
    [
        ("Apple GPU", "unknown"),
        ("unnamed adapter", "unknown"),
        ("WebKit WebGL", "unknown"),
        ("ANGLE (Google, Vulkan 1.3.0 (SwiftShader Device (Subzero)))", "swiftshader"),
        ("ANGLE (Mesa, llvmpipe (LLVM 15.0.6 256 bits), OpenGL 4.5)", "mesa"),
        ("ANGLE (Microsoft, Microsoft Basic Render Driver Direct3D11)", "software"),
        ("intel gen-9 (software)", "software"),
        ("ANGLE (NVIDIA, NVIDIA GeForce RTX 3060 Direct3D11)", "hardware"),
        ("ANGLE (Apple, ANGLE Metal Renderer: Apple M2, Unspecified Version)", "hardware"),
        ("apple metal-3", "hardware"),
        ("Mali-G78", "hardware"),
        ("samsung rdna-2", "hardware"),
    ],
)
def test_renderer_is_hardware_only_if_it_names_gpu(renderer, driver):
    assert classify_renderer(renderer) == driver

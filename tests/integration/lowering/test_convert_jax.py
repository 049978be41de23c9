"""convert_jax, as a user's script calls it."""

import os
import subprocess

import numpy as np
import pytest

from conformance.errors import StepError, UnsupportedError
from tests.integration.lowering.harness import build_conversion_script
from tests.support.cli import ROOT

DENSE_SCRIPT = """
    weights = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    def apply_fn(w, x):
        mask = np.where(np.arange(64) < 60, 0, -np.inf).astype(np.float32)
        return jnp.exp(x @ w * 1e-9 * 1e8 + mask)
    convert_jax(apply_fn, weights, input_signatures=[tf.TensorSpec((1, 64))],
        model_dir=MODEL_DIR, {})
"""


def test_convert_jax_keeps_io_names_when_shapes_repeat(harness):
    model = harness.run_script("""
        def apply_fn(params, batch, scale):
            return {"sum": batch["a"] + batch["b"], "parts": (batch["a"] * scale, params["c"])}
        vector = jax.ShapeDtypeStruct((2,), np.float32)
        gain = tf.TensorSpec([2], name="Gain")
        convert_jax(apply_fn, {"c": tf.Variable([7.0, 8.0])}, model_dir=MODEL_DIR,
            input_signatures=[{"a": vector, "b": ((2,), "float32")}, gain],
            metadata={"author": "me"}, use_structured_outputs_names=True, strip_debug_ops=True)
    """)
    feed = {"batch_a": [1, 2], "batch_b": [10, 20], "Gain": [3, 4]}
    (outputs,) = harness.run(model, "node-cpu", [{k: np.float32(v) for k, v in feed.items()}])
    values = {name: array.tolist() for name, array in outputs.items()}
    assert values == {"sum": [11, 22], "parts_0": [3, 8], "parts_1": [7, 8]}
    assert list(model.document["signature"]["inputs"]) == list(feed)
    assert list(values) == ["parts_0", "parts_1", "sum"]
    metadata = model.document["userDefinedMetadata"]
    assert metadata == {"author": "me", "structuredOutputKeys": list(values)}


def test_convert_jax_accepts_every_converter_option(harness):
    options = (
        "signature_def='serving_default', saved_model_tags='serve', skip_op_check=True, "
        "control_flow_v2=True, experiments=True, frozen_graph_dir=MODEL_DIR"
    )
    model = harness.run_script(
        build_conversion_script("jnp.tanh", "((2,), np.float32)", options=options)
    )
    assert model.find_nodes("Tanh")
    assert b"Tanh" in (model.directory / "model.json.frozen").read_bytes()


def test_convert_jax_shards_weights(harness):
    model = harness.run_script(DENSE_SCRIPT.format("weight_shard_size_bytes=4096"))
    sizes = [path.stat().st_size for path in model.directory.glob("*.bin")]
    assert len(sizes) == 5
    assert max(sizes) == 4096


@pytest.mark.parametrize(
    ("dtype", "bytes_per_weight"), [("float16", 2), ("uint16", 2), ("uint8", 1)]
)
def test_quantization_shrinks_weights_and_preserves_masks(harness, dtype, bytes_per_weight):
    model = harness.run_script(DENSE_SCRIPT.format(f"quantization_dtype_map={{'{dtype}': True}}"))
    assert (
        0
        <= sum(f.stat().st_size for f in model.directory.glob("*.bin")) - 64 * 64 * bytes_per_weight
        < 512
    )
    weights = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    (outputs,) = harness.run(model, "node-cpu", [{"x": np.eye(1, 64, dtype=np.float32)}])
    expected = np.exp(weights[:1] / 10) * (np.arange(64) < 60)
    # The tolerance is half a uint8 step over a range of 8, times the slope of 0.1.
    np.testing.assert_allclose(outputs["output_0"], expected, rtol=0.1 * 4 / 255)


def test_convert_jax_narrows_float64_with_warning(harness):
    script = build_conversion_script("lambda x: x * 2", "((2,), np.float64)").replace(
        "\n", "\n    "
    )
    model = harness.run_script(f"with jax.enable_x64():\n    {script}")
    assert model.warnings == ["tfjs has no float64, so the model computes in float32"]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_convert_jax_widens_half_precision_with_warning(harness, dtype):
    function = f"lambda x: (x.astype(jnp.{dtype}) / 3).astype(np.float32)"
    model = harness.run_script(build_conversion_script(function, "((1,), np.float32)"))
    assert model.warnings == [f"tfjs has no {dtype}, so the model computes in float32"]
    (outputs,) = harness.run(model, "node-cpu", [{"input_1": np.float32([1])}])
    assert outputs["output_0"] == np.float32(1 / 3)


@pytest.mark.slow
def test_quantization_preserves_random_and_fft_tables(harness):
    function = """lambda seed, x: (
        jax.random.normal(jax.random.key(seed), (50,)),
        jax.random.uniform(jax.random.key(seed), (9,), np.float16),
        jnp.abs(jnp.fft.rfft(x)))"""
    signatures = "((), np.int32)", "((2, 200), np.float32)"
    feed = {"input_1": np.array(7, np.int32), "input_2": np.eye(2, 200, 3, np.float32) + 1}
    unquantized, quantized = (
        harness.run(
            harness.run_script(build_conversion_script(function, *signatures, options=options)),
            "node-cpu",
            [feed],
        )[0]
        for options in ("", "quantization_dtype_map={'uint8': True}")
    )
    for name, expected in unquantized.items():
        np.testing.assert_array_equal(quantized[name], expected)


def test_convert_jax_keeps_non_array_leaves_static(harness):
    model = harness.run_script("""
        params = {"w": np.float32([1, -2]), "activation": jax.nn.relu, "depth": 2, "name": "mlp"}
        def apply_fn(p, x):
            for _ in range(p["depth"] if p["name"] == "mlp" else 0):
                x = p["activation"](x * p["w"]) + 1
            return x
        convert_jax(apply_fn, params, input_signatures=[((2,), np.float32)], model_dir=MODEL_DIR)
    """)
    (outputs,) = harness.run(model, "node-cpu", [{"x": np.float32([3, 3])}])
    assert outputs["output_0"].tolist() == [5, 1]


def test_lowering_rejects_unknown_parameter(harness):
    with pytest.raises(UnsupportedError, match=r"lower neg .* parameter twice; .*script\.py:5"):
        harness.run_script("""
            from jax.extend.core import Primitive
            later = Primitive("neg")
            later.def_abstract_eval(lambda x, twice: x)
            convert_jax(lambda _, x: later.bind(x, twice=True), {}, model_dir=MODEL_DIR,
                input_signatures=[((2,), np.float32)])
        """)


@pytest.mark.parametrize(
    ("function", "primitive"),
    [
        ("lambda x: jnp.linalg.eigvalsh(x)", "eigh"),
        ("lambda x: jnp.fft.rfft(x, 1031).real", "fft"),
        ("lambda x: x.astype(jnp.float8_e5m2).astype(np.float32)", "convert_element_type"),
        ("lambda x: lax.bitcast_convert_type(x, np.int32)", "bitcast_convert_type"),
        ("lambda x: lax.reduce_precision(x, 5, 10)", "reduce_precision"),
        ("lambda x: x + jax.random.normal(jax.random.key(0, impl='rbg'))", "random_seed"),
        ("lambda x: x.at[np.array([0, 0])].apply(jnp.sin)", "scatter"),
        ("lambda x: lax.map(lambda row: jnp.nextafter(row, 9), x)", "nextafter"),
        ("lambda x: jax.pure_callback(np.sin, x, x)", "pure_callback"),
        ("lambda x: (jax.experimental.io_callback(print, None, x), x)[1]", "io_callback"),
    ],
)
def test_lowering_error_names_primitive_and_line(harness, function, primitive):
    with pytest.raises(UnsupportedError, match=rf"lower {primitive} .*someone/script\.py:2\)"):
        harness.run_script(build_conversion_script(function, "((3, 3), np.float32)"))


def test_lowering_error_omits_line_for_jax_function(harness):
    with pytest.raises(UnsupportedError, match=r"lower nextafter for tfjs: [a-z; ]+$"):
        harness.run_script("""
            convert_jax(lax.nextafter, 2.0, input_signatures=[((3,), "float32")],
                model_dir=MODEL_DIR)
        """)


def test_lowering_error_reports_required_static_size(harness):
    options = "polymorphic_shapes=['(n,)']"
    with pytest.raises(UnsupportedError, match=r"cummax .* fixed length, not n; .*script\.py:2"):
        harness.run_script(
            build_conversion_script(
                "lambda x: lax.cummax(x)", "((None,), 'float32')", options=options
            )
        )


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ("None", "Name it in polymorphic_shapes"),
        ("['(b,)', '(c,)']", "one entry for each"),
        ("['(a*b,)']", "no input's shape determines the dimension a"),
    ],
)
def test_convert_jax_rejects_undetermined_dimensions(harness, shapes, message):
    options = f"polymorphic_shapes={shapes}"
    with pytest.raises(StepError, match=message):
        harness.run_script(
            build_conversion_script("jnp.mean", "tf.TensorSpec([None])", options=options)
        )


SCRIPT = """
import sys
from conformance.export.lowering import convert_jax
path = list(sys.path)
for name in ("first", "m"):
    convert_jax(lambda p, x: p * x, 2.0, input_signatures=[((3,), "float32")], model_dir=name)
    leaked = {"tensorflow_decision_forests", "tensorflow_hub", "tensorflowjs"} & sys.modules.keys()
    assert not leaked, leaked
    assert sys.path == path, sys.path
"""


def test_convert_jax_leaves_no_stub_modules(harness, tmp_path):
    python_path = os.pathsep.join([str(ROOT), str(harness.machine.ensure_tensorflowjs_directory())])
    command = [harness.machine.ensure_toolchain("current", ()).python, "-c", SCRIPT]
    subprocess.run(command, cwd=tmp_path, env={**os.environ, "PYTHONPATH": python_path}, check=True)
    assert (tmp_path / "m" / "model.json").is_file()


@pytest.mark.slow
def test_convert_jax_locates_converter_without_tensorflowjs(harness, tmp_path):
    """In an environment like that of the `export` extra, which lacks tensorflowjs."""
    extras = ("filelock", "packaging", "platformdirs", "psutil", "uv")
    python = harness.machine.ensure_toolchain("current", extras).python
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    subprocess.run([python, "-c", SCRIPT], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "m" / "model.json").is_file()

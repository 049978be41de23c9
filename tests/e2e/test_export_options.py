"""`export --shape` and `--quantize`, each checked by gating the exported model."""

import numpy as np
import pytest

from conformance.graph.quantization import should_quantize
from tests.support.cli import write_cases

NETWORK_CASE = """
    @case
    def net():
        w, v = np.random.default_rng(0).standard_normal((2, 64, 64), np.float32) / 8
        bias = np.linspace(-1, 1, 64, dtype=np.float32)
        def fn(x, scales):
            y = jnp.tanh(x @ w + bias) @ v
            return {"y": y * scales[:, None, None], "mean": y.sum(1) / x.shape[1]}
        return fn, (floats(2, 5, 64), np.float32([2, 3]))
"""
SHAPE_OPTIONS = ("--shape", "x=b,n,64", "--shape", "scales=b")
RUNTIME_BY_FORMAT = {"tfjs": "node-cpu", "onnx": "onnxruntime", "savedmodel": "tf-cpu"}
slow = pytest.mark.slow


def run_export(cli, format_name, *options):
    outcome = cli("export", "cases.py", "--to", format_name, "--dir", "out", *options)
    assert outcome.code == 0, outcome.err
    return outcome


def run_gate(cli, format_name, *options):
    oracle_options = ("--inputs", "out", "--expected", "out")
    return cli(
        "gate", "out", *oracle_options, "--runtimes", RUNTIME_BY_FORMAT[format_name], *options
    )


def get_model_size_in_bytes(directory):
    return sum(
        path.stat().st_size for path in directory.iterdir() if path.suffix in (".bin", ".onnx")
    )


@pytest.mark.parametrize(
    ("format_name", "toolchain"),
    [
        ("tfjs", "current"),
        pytest.param("onnx", "current", marks=slow),
        pytest.param("savedmodel", "current", marks=slow),
        *(pytest.param(format_name, "legacy", marks=slow) for format_name in RUNTIME_BY_FORMAT),
    ],
)
def test_dynamic_model_is_gated_at_two_sizes(cli, tmp_path, format_name, toolchain):
    write_cases(tmp_path / "cases.py", NETWORK_CASE)
    run_export(cli, format_name, *SHAPE_OPTIONS, "--toolchain", toolchain)
    inputs, expected = (
        np.load(tmp_path / f"out/{stem}.resized.npz") for stem in ("inputs", "expected")
    )
    assert inputs["x"].shape == (3, 6, 64)
    assert inputs["scales"].shape == (3,)
    assert sorted(x.shape for x in expected.values()) == [(3, 6, 64), (3, 64)]
    outcome = run_gate(cli, format_name, "--toolchain", toolchain)
    assert [(result["status"], result["warnings"]) for result in outcome.list_results()] == [
        ("pass", [])
    ] * 2


@slow
def test_resized_sample_is_checked_and_removed_by_static_export(cli, tmp_path):
    write_cases(tmp_path / "cases.py", NETWORK_CASE)
    run_export(cli, "onnx", *SHAPE_OPTIONS)
    first_sample_outcome = cli(
        "gate", "out", "--inputs", "out/inputs.npz", "--expected", "out/expected.npz"
    )
    assert first_sample_outcome.code == 0
    assert len(first_sample_outcome.list_results()) == 2
    resized_path = tmp_path / "out/expected.resized.npz"
    exported_bytes = resized_path.read_bytes()
    np.savez(resized_path, **{name: x * 1.01 for name, x in np.load(resized_path).items()})
    assert [result["status"] for result in run_gate(cli, "onnx").list_results()] == [
        "pass",
        "mismatch",
    ]
    # An edited file is the user's, and would stay.
    resized_path.write_bytes(exported_bytes)
    run_export(cli, "onnx")
    assert not list((tmp_path / "out").glob("*resized*"))


@slow
@pytest.mark.parametrize(
    ("format_name", "dtype", "bytes_per_weight"),
    [
        ("tfjs", "uint8", 1),
        ("onnx", "float16", 2),
        ("tfjs", "float16", 2),
        ("onnx", "uint8", 1),
    ],
)
def test_quantized_model_is_smaller_and_gated_as_quantized(
    cli, tmp_path, format_name, dtype, bytes_per_weight
):
    write_cases(tmp_path / "cases.py", NETWORK_CASE)
    run_export(cli, format_name, *SHAPE_OPTIONS, "--quantize", dtype)
    assert 0 < get_model_size_in_bytes(tmp_path / "out") - 2 * 64 * 64 * bytes_per_weight < 5000
    outcome = run_gate(cli, format_name)
    assert outcome.code == 0, outcome.out
    assert f"quantized ({dtype}-weights)" in " ".join(outcome.report["notes"])


@slow
@pytest.mark.parametrize("format_name", ["tfjs", "onnx"])
def test_quantization_covers_loops_and_skips_masks_and_tables(cli, tmp_path, format_name):
    cases = """
        @case
        def net():
            w = np.random.default_rng(0).standard_normal((64, 64), np.float32) / 16
            mask = np.triu(np.full((4, 64), -np.inf, np.float32), 9)
            places = np.arange(256, dtype=np.float32).reshape(4, 64) * 17
            def fn(x):
                y = jax.lax.fori_loop(0, 3, lambda _, h: jnp.tanh(h @ w + x), x)
                return jax.nn.softmax(y + mask), jnp.sin(x + places)
            return fn, (floats(4, 64),)
    """
    write_cases(tmp_path / "cases.py", cases)
    run_export(cli, format_name, "--quantize", "uint8")
    assert get_model_size_in_bytes(tmp_path / "out") < 3 * 64 * 64
    outcome = run_gate(cli, format_name)
    assert outcome.code == 0, outcome.out
    assert outcome.get_result()["outputs"][1]["precision"] == "float32"


@slow
def test_export_warns_if_nothing_is_quantized(cli, tmp_path):
    write_cases(tmp_path / "cases.py", "net = case(lambda: (lambda x: x * 0.3, (floats(3),)))")
    assert "--quantize changed nothing" in run_export(cli, "onnx", "--quantize", "uint8").err


@slow
def test_position_table_requires_bounded_size(cli, tmp_path):
    cases = """
        @case
        def net():
            table = jnp.linspace(0, 1, 8)
            return (lambda x: x + table[: x.shape[0]]), (floats(8),)
    """
    write_cases(tmp_path / "cases.py", cases)
    unbounded_outcome = cli("export", "cases.py", "--to", "tfjs", "--dir", "out", "--shape", "x=n")
    assert unbounded_outcome.code == 1
    assert not (tmp_path / "out").exists()
    assert "bound a size" in unbounded_outcome.err
    run_export(cli, "tfjs", "--shape", "x=n<=8")
    assert np.load(tmp_path / "out/inputs.resized.npz")["x"].shape == (7,)
    assert run_gate(cli, "tfjs").code == 0


@slow
@pytest.mark.parametrize("format_name", ["tfjs", "onnx"])
def test_export_derives_size_from_sum_of_dimensions(cli, tmp_path, format_name):
    function_source = "lambda x, mask: x * (mask.shape[0] - x.shape[0]) + mask.sum()"
    write_cases(
        tmp_path / "cases.py", f"net = case(lambda: ({function_source}, (floats(2), floats(7))))"
    )
    run_export(cli, format_name, "--shape", "x=n", "--shape", "mask=p+n")
    assert run_gate(cli, format_name).code == 0


@pytest.mark.parametrize(("peak", "is_quantized"), [(1e-9, False), (0.5, True), (-1e4, False)])
def test_quantization_skips_matrix_outside_representable_range(peak, is_quantized):
    assert should_quantize(np.float32([[1e-10, 0], [0, peak]])) == is_quantized


def test_symbolic_shape_error_suggests_shape_option(cli, tmp_path):
    spec = "floats(*jax.export.symbolic_shape('b, 16'))"
    write_cases(tmp_path / "cases.py", f"net = case(lambda: (lambda x: x, ({spec},)))")
    outcome = cli("run", "cases.py", "--runtimes", "jax-jit")
    assert "`conformance export --shape x=b,16`" in outcome.get_result()["message"]


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        (("--to", "onnx", "--quantize", "int4"), "float16, uint8"),
        (("--to", "savedmodel", "--quantize", "uint8"), "is for tfjs, onnx, litert"),
        (("--to", "onnx", "--shape", "x=b,64"), "which is [2, 5, 64] in the case"),
    ],
)
def test_export_rejects_invalid_options(cli, tmp_path, options, expected_text):
    write_cases(tmp_path / "cases.py", NETWORK_CASE)
    cli("export", "cases.py", "--dir", "out", *options).assert_refused(expected_text)
    assert not (tmp_path / "out").exists()

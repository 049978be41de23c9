"""Validation and repair of ONNX exports."""

import onnx
import pytest

from tests.support.cli import HEADER_LINE_COUNT, run_conformance, write_cases

CASES = """
    import flax.linen as nn
    from jax import lax

    @case
    def sampled():
        return (lambda x, seed: jax.random.categorical(jax.random.key(seed), x)), (floats(40), 7)
    @case
    def noise_in_a_loop():
        def step(i, x): return x + jax.random.normal(jax.random.fold_in(jax.random.key(1), i), (3,))
        return (lambda x: lax.fori_loop(0, 2, step, x)), (floats(3),)
    @case
    def conv_without_a_batch():
        layer = nn.Conv(3, (2,))
        params = layer.init(jax.random.key(1), np.zeros((6, 2), np.float32))
        return (lambda x: layer.apply(params, x)), (floats(6, 2),)
    @case
    def take_with_a_positional_axis():
        return (lambda x: jnp.take(x, np.array([2, 0]), 1)), (floats(2, 3),)
    @case
    def cumsum_with_a_positional_axis():
        return (lambda x: jnp.cumsum(x, 1)), (floats(2, 3),)
    @case(sizes={"form": range(3)})
    def pooling(form):
        window = [(1, 3, 3, 1), (1, 1, 2, 3), (2, 2, 1, 3)][form]
        steps = tuple(min(n, 2) for n in window)
        return (lambda x: lax.reduce_window(x, -np.inf, lax.max, window, steps, "SAME")), (
            floats(3, 7, 8, 5),)
    @case
    def spectrum():
        bands = np.linspace(0, 1, 15, dtype=np.float32).reshape(5, 3)
        return (lambda x: abs(jnp.fft.rfft(x)) ** 2 @ bands), (floats(2, 8),)
    @case
    def signed_shift():
        return (lambda flags: flags << 3), (np.int32([1, 2, 3]),)
"""


@pytest.fixture(scope="module")
def run_outcome(tmp_path_factory):
    directory = tmp_path_factory.mktemp("onnx")
    write_cases(directory / "cases.py", CASES)
    return run_conformance(directory, "run", "cases.py", "--runtimes", "onnxruntime")


@pytest.mark.slow
@pytest.mark.parametrize(("case", "line"), [("sampled", 6), ("noise_in_a_loop", 9)])
def test_export_rejects_keyed_random_numbers_with_source_line(run_outcome, case, line):
    result = run_outcome.get_result(case=case)
    assert result["status"] == "unsupported"
    assert result["stage"] == "export"
    assert f"cases.py:{HEADER_LINE_COUNT + line})" in result["message"]


@pytest.mark.slow
@pytest.mark.parametrize("case", ["conv_without_a_batch", "take_with_a_positional_axis"])
def test_export_falls_back_to_unpatched_jaxpr(run_outcome, case):
    result = run_outcome.get_result(case=case)
    assert result["status"] == "pass", result["message"]
    assert "the plain jaxpr" in result["warnings"][0]


@pytest.mark.slow
def test_patches_are_reverted_after_export(run_outcome):
    assert run_outcome.get_result(case="cumsum_with_a_positional_axis")["status"] == "pass"


@pytest.mark.slow
def test_reduce_window_supports_four_axes(run_outcome):
    assert [result["status"] for result in run_outcome.list_results(case="pooling")] == ["pass"] * 3


@pytest.mark.slow
@pytest.mark.parametrize("case", ["spectrum", "signed_shift"])
def test_invalid_model_is_export_error(run_outcome, case):
    result = run_outcome.get_result(case=case)
    assert result["status"] == "error"
    assert result["stage"] == "export"
    assert "jax2onnx wrote an invalid model" in result["message"]


@pytest.mark.slow
def test_growing_cache_has_symbolic_size_and_floor_division(cli, tmp_path):
    function_source = (
        "lambda past, new: jnp.tanh(jnp.concatenate([past, new]) * (-past.shape[0] // 2))"
    )
    write_cases(
        tmp_path / "cases.py",
        f"net = case(lambda: ({function_source}, (floats(3, 4), floats(1, 4))))",
    )
    assert cli("export", "cases.py", "--to", "onnx", "--dir", "m", "--shape", "past=p,4").code == 0
    graph = onnx.load(tmp_path / "m/model.onnx").graph
    assert graph.output[0].type.tensor_type.shape.dim[0].dim_param == "p + 1"
    runtimes = ("onnxruntime", "ort-web-webgpu")
    outcome = cli("gate", "m", "--inputs", "m", "--expected", "m", "--runtimes", ",".join(runtimes))
    assert outcome.code == 0, outcome.out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "expected_text"),
    [
        ("lambda x: jax.pure_callback(np.sin, x, x)", "pure_callback"),
        ("lambda x: jnp.pad(x, ((0, x.shape[0] % 2), (0, 0)))", "with dynamic shapes"),
    ],
)
def test_export_blames_dynamic_shapes_only_if_static_export_succeeds(
    cli, tmp_path, function, expected_text
):
    write_cases(tmp_path / "cases.py", f"net = case(lambda: ({function}, (floats(3, 4),)))")
    outcome = cli("export", "cases.py", "--to", "onnx", "--dir", "m", "--shape", "x=b,4")
    assert outcome.code != 0
    assert expected_text in outcome.err
    assert ("with dynamic shapes" in outcome.err) == ("pad" in function)


@pytest.mark.slow
def test_model_over_two_gigabytes_uses_external_data(cli, tmp_path):
    cases = """
        @case
        def net():
            rows = np.arange(2**14, dtype=np.float32)[:, None] / 7
            tables = [rows + np.linspace(k, 5, 11_200, dtype=np.float32) for k in range(3)]
            return (lambda ids: sum(jnp.asarray(t)[ids] for t in tables)), (np.int32([0, 16_383]),)
    """
    write_cases(tmp_path / "cases.py", cases)
    outcome = cli("export", "cases.py", "--to", "onnx", "--dir", "m", "--timeout", 900)
    assert outcome.code == 0, outcome.err
    assert (tmp_path / "m/model.onnx.data").stat().st_size > 2**31
    assert cli("gate", "m", "--inputs", "m", "--expected", "m").code == 0
    write_cases(tmp_path / "cases.py", "net = case(lambda: (jnp.tanh, (floats(3),)))")
    assert cli("export", "cases.py", "--to", "onnx", "--dir", "m").code == 0
    assert not (tmp_path / "m/model.onnx.data").exists()


@pytest.mark.slow
def test_nested_jit_exports_on_newest_supported_jax(cli, tmp_path):
    function_source = "lambda x: jax.jit(lambda y: jnp.take(y, np.array([2, 0]), 0) * 2)(x)"
    write_cases(tmp_path / "cases.py", f"net = case(lambda: ({function_source}, (floats(3),)))")
    toolchain_options = ("--toolchain", "current", "--with", "jax==0.12.1")
    assert (
        cli("run", "cases.py", "--runtimes", "onnxruntime", *toolchain_options).get_result()[
            "status"
        ]
        == "pass"
    )

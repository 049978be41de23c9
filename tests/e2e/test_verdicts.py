"""Verdicts on real runtimes. The cases share commands, since startup dominates the run time."""

import re

import pytest

from tests.support.cli import MODELS, run_conformance, write_cases

CASES = """
    ramp = np.linspace(1, 2, 64, dtype=np.float32)

    plain = case(lambda: (lambda x: jnp.tanh(x) * 3, (floats(64),)))

    @case
    def stored_in_16_bits():
        weights = jnp.asarray(ramp, jnp.bfloat16)
        def fn(x):
            stored = x * weights[::-1].astype(np.float32)
            return {"stored": stored, "computed": (weights * weights).astype(np.float32) * x}
        return fn, (floats(64),)

    @case
    def loops_and_random_bits():
        def fn(x):
            noise = jax.random.normal(jax.random.key(0), x.shape)
            return jax.lax.scan(lambda total, v: (total + v, total), 0.0, x + noise)[1]
        return fn, (floats(8),)

    dead = case(lambda: (lambda x: jax.nn.relu(x - 1e9), (floats(64),)))
    half_dead = case(lambda: (lambda x: (x, jnp.log(-1 - x * x)), (floats(64),)))

    @case
    def drawn_again():
        from conformance.sampling import generate_array
        first = generate_array("x", (64,), np.dtype("float32"), seed=0)
        return lambda x: x - first, (floats(64),)

    @case(ranges={"x": (0.5, 4), "ids": (0, 63)})
    def ranged():
        def fn(x, ids):
            return jnp.log(x).sum() + jnp.take(ramp, ids, fill_value=np.nan).sum()
        return fn, (floats(64), jax.ShapeDtypeStruct((64,), np.int32))

    def on_the_runtime(change, fn=lambda x: x):
        # Plants a fault in jax-jit's worker, and in no other process.
        def planted(x):
            is_runtime = "conformance.formats.jax.adapter" in sys.modules
            return change(fn(x)) if is_runtime else fn(x)
        return planted

    def complain(x):
        os.write(2, b"E0000 autotuner.cc:1] Results do not match the reference. This is a bug.\\n")
        os.write(2, b"E0000 picker.cc:1] Results mismatch between different convolution algorithms")
        return x

    def nudge(x):
        return x * (1 + 1e-6)

    def cholesky(x):
        return jnp.linalg.cholesky(jnp.diag(x))

    def differs_when_traced(x):
        return x * 1.001 if isinstance(x, jax.core.Tracer) else x

    traced_otherwise = case(lambda: (differs_when_traced, (ramp,)))
    off = case(lambda: (on_the_runtime(lambda y: y * 1.01), (ramp,)))
    excused = case(rtol=0.02)(off.build)
    complaining = case(lambda: (on_the_runtime(complain), (ramp,)))
    custom_call = case(lambda: (on_the_runtime(jnp.negative, cholesky), (ramp[:4],)))
    halves = case(lambda: (lambda x: on_the_runtime(nudge)(x).round(), (floats(64),)))
    clipped = case(lambda: (on_the_runtime(lambda y: y.clip(-65504, 65504)), (floats(64),)))
"""


@pytest.fixture(scope="module")
def jit_outcome(tmp_path_factory):
    directory = tmp_path_factory.mktemp("verdicts")
    write_cases(directory / "cases.py", CASES)
    return run_conformance(
        directory, "run", "cases.py", "--runtimes", "jax-jit", "--inputs-from", "edge"
    )


def get_status_and_warnings(outcome, case):
    result = outcome.get_result(case=case, sample=0)
    return result["status"], " ".join(result["warnings"])


def get_output_precisions(result):
    return {output["name"]: output["precision"] for output in result["outputs"]}


@pytest.mark.parametrize("case", ["plain", "loops_and_random_bits", "drawn_again", "ranged"])
def test_ordinary_case_passes_without_warning(jit_outcome, case):
    assert get_status_and_warnings(jit_outcome, case) == ("pass", "")


def test_tracing_difference_is_not_treated_as_noise(jit_outcome):
    status, warnings = get_status_and_warnings(jit_outcome, "traced_otherwise")
    assert status == "mismatch"
    assert "nois" not in warnings


def test_bfloat16_tolerance_applies_only_to_rounded_outputs(jit_outcome):
    result = jit_outcome.get_result(case="stored_in_16_bits", sample=0)
    assert get_output_precisions(result) == {"stored": "float32", "computed": "bfloat16"}


def test_degenerate_reference_is_unavailable_or_warns(jit_outcome):
    assert get_status_and_warnings(jit_outcome, "dead")[0] == "unavailable"
    status, warnings = get_status_and_warnings(jit_outcome, "half_dead")
    assert status == "pass"
    assert "output_1 is all NaN" in warnings


def test_edge_inputs_detect_faults_that_default_inputs_miss(jit_outcome):
    assert jit_outcome.get_statuses("sample", case="halves") == {
        0: "pass",
        1: "mismatch",
        2: "pass",
    }
    assert jit_outcome.get_statuses("sample", case="clipped") == {
        0: "pass",
        1: "pass",
        2: "mismatch",
    }


def test_edge_inputs_stay_within_ranges(jit_outcome):
    results = jit_outcome.list_results(case="ranged")
    assert [(result["status"], result["warnings"]) for result in results] == [("pass", [])] * 3


def test_case_tolerance_overrides_default(jit_outcome):
    assert get_status_and_warnings(jit_outcome, "off")[0] == "mismatch"
    (output,) = jit_outcome.get_result(case="excused", status="pass")["outputs"]
    assert output["precision"] == "override"
    assert output["share"] == pytest.approx(0.5, rel=0.01)


def test_xla_warnings_attach_only_to_originating_result(jit_outcome):
    status, warnings = get_status_and_warnings(jit_outcome, "complaining")
    assert status == "pass"
    assert "Results do not match the reference" in warnings
    assert "Results mismatch between different convolution algorithms" in warnings
    assert [
        result["case"] for result in jit_outcome.list_results() if "XLA" in str(result["warnings"])
    ] == ["complaining"]


def test_jit_mismatch_stores_hlo_and_custom_calls(jit_outcome):
    evidence = jit_outcome.get_result(case="custom_call", status="mismatch")["evidence"]
    (call,) = evidence["custom_calls"]
    assert "potrf" in call
    assert call in (jit_outcome.directory / evidence["hlo"]).read_text()
    assert not any(result["evidence"] for result in jit_outcome.list_results(status="pass"))


def test_option_overrides_case_tolerance_and_vacuous_case_exits_3(cli, tmp_path):
    write_cases(tmp_path / "cases.py", CASES)
    targets = [f"cases.py::{name}" for name in ("excused", "dead")]
    outcome = cli("run", *targets, "--runtimes", "jax-jit", "--atol", 0.2)
    assert outcome.get_result(case="excused")["outputs"][0]["share"] == pytest.approx(0.1, rel=0.01)
    assert outcome.code == 3
    assert "proves nothing" in outcome.out


def test_bundled_cases_do_not_override_tolerance():
    assert not [file for file in MODELS.glob("*.py") if re.search("[ra]tol", file.read_text())]


@pytest.mark.slow
def test_gpu_sine_passes_and_large_angle_cosine_mismatches(cli, tmp_path):
    body = """
        @case
        def sine():
            def fn(x, turns):
                return {"sine": jnp.sin(3 * x), "square": x * x, "zeros": 3 * jnp.sin(turns)}
            return fn, (floats(2048), np.float32(np.arange(2048) % 16 * np.pi / 2))
    """
    write_cases(tmp_path / "cases.py", body)
    targets = ["cases.py", f"{MODELS}/known_bugs.py::cos_large"]
    outcome = cli("run", *targets, "--runtimes", "tfjs-webgl,tfjs-webgpu,tfjs-wasm")
    assert set(outcome.get_statuses(case="sine").values()) == {"pass"}, outcome.out
    for runtime in ("tfjs-webgl", "tfjs-webgpu"):
        result = outcome.get_result(case="sine", runtime=runtime)
        assert result["gpu_calls"] > 0
        assert get_output_precisions(result)["sine"] == "gpu-trigonometry"
        assert get_output_precisions(result)["square"] == "float32"
        assert outcome.get_result(case="cos_large", runtime=runtime)["status"] == "mismatch"


@pytest.mark.slow
def test_run_suspects_reference_when_runtimes_agree(cli, tmp_path):
    body = """
        def fn(x):
            return x * 2 if isinstance(x, jax.core.Tracer) else x * 3
        odd_op_by_op = case(lambda: (fn, (floats(8),)))
    """
    write_cases(tmp_path / "cases.py", body)
    outcome = cli("run", "cases.py", "--runtimes", "jax-jit,onnxruntime")
    for result in outcome.list_results():
        assert result["status"] == "mismatch"
        assert any(text.endswith("the reference is the suspect") for text in result["warnings"])
    assert outcome.code == 1

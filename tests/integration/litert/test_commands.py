"""The CLI commands on .tflite files."""

import subprocess

import pytest
from uv import find_uv_bin

from conformance.config.runtime_matrix import plan_configs
from conformance.config.settings import build_settings
from conformance.errors import UsageError
from conformance.formats.litert.reader import read_litert
from conformance.formats.registry import list_runtime_names
from tests.integration.litert import examples
from tests.integration.litert.model_builder import SubgraphBuilder
from tests.support.cli import MODELS, run_conformance, write_cases
from tests.support.explain import REPORT_PATH, prepare_gate_command
from tests.support.models import generate_floats

slow = pytest.mark.slow
RUNTIMES = ["litert", "litert-wasm", "litert-webgpu"]
X = generate_floats(4, 8)


def build_unary_model(op="NEG", sibling=None):
    builder = SubgraphBuilder(sibling)
    dynamic = {"shapeSignature": [-1, 8]}
    return builder.set_outputs(
        builder.op(op, [builder.input("x", X, **dynamic)], "y", X, **dynamic)
    )


def plan_required_runtimes(**options):
    return {config.runtime: config.required for config in plan_configs(build_settings(options))}


def test_litert_runtimes_run_only_if_named_or_all():
    assert not set(RUNTIMES) & set(plan_required_runtimes())
    is_required = plan_required_runtimes(runtimes="all")
    assert list(is_required) == list_runtime_names()
    assert is_required["litert"]
    assert is_required["litert-wasm"]
    assert not is_required["litert-webgpu"]
    assert not is_required["jax-gpu"]
    assert plan_required_runtimes(runtimes="all,litert-webgpu")["litert-webgpu"]


def test_gate_with_saved_tensors_needs_no_framework_and_verify_checks_digest(cli, tmp_path):
    model = build_unary_model().save(tmp_path)
    outcome = cli(*prepare_gate_command(tmp_path, model, {"x": X}, {"y": -X}))
    assert outcome.code == 0
    assert outcome.get_statuses() == {"litert": "pass"}
    assert not {"jax", "tensorflow"} & set(outcome.get_result()["versions"])
    assert cli("verify", model, "--report", REPORT_PATH).code == 0
    assert (
        "litert-wasm was not"
        in cli("verify", model, "--report", REPORT_PATH, "--runtimes", "all").out
    )
    assert cli("verify", build_unary_model("ABS").save(tmp_path), "--report", REPORT_PATH).code == 1


@pytest.mark.parametrize("name", ["FlexErf", "MyOp"])
def test_gate_reports_flex_and_custom_ops_as_unsupported(cli, tmp_path, name):
    builder = build_unary_model("CUSTOM")
    builder.tree.operatorCodes[0].customCode = name
    outcome = cli(*prepare_gate_command(tmp_path, builder.save(tmp_path), {"x": X}, {"y": X}))
    result = outcome.get_result()
    assert result["status"] == "unsupported"
    assert name in result["message"]
    assert "conformance fix" not in outcome.out


def test_gate_prints_each_interpreter_error_on_its_own_line(cli, tmp_path):
    model = examples.build_out_of_bounds_model().save(tmp_path)
    x = examples.X
    outcome = cli(*prepare_gate_command(tmp_path, model, {"x": x}, {"y": x[:1]}))
    expected_lines = ["gather index out of bounds", "Node number 0 (GATHER) failed to invoke."]
    assert outcome.get_result()["message"].splitlines() == expected_lines
    assert "conformance fix" not in outcome.out


def test_reader_rejects_truncated_file(tmp_path):
    builder = SubgraphBuilder()
    model = builder.set_outputs(
        builder.op("MUL", [builder.input("x", X), builder.constant("w", X)], "y", X)
    )
    path = model.add_signature("main").save(tmp_path)
    content = path.read_bytes()
    # The last few bytes are only the padding of a name.
    for length in range(0, len(content) - 4, 7):
        path.write_bytes(content[:length])
        with pytest.raises(UsageError, match=r"truncated|not a LiteRT model"):
            read_litert(path)


def test_gate_rejects_non_litert_file(cli, tmp_path):
    model = tmp_path / "model.tflite"
    model.write_text("weights of another kind")
    outcome = cli(*prepare_gate_command(tmp_path, model, {"x": X}, {"y": X}))
    outcome.assert_refused("not a LiteRT model")


def test_browser_reports_aliased_outputs_as_unsupported(cli, tmp_path):
    model = build_unary_model().add_signature("main")
    output_maps = model.tree.signatureDefs[0].outputs
    (first_output,) = output_maps
    output_maps.append(type(first_output)("z", first_output.tensorIndex))
    gate = prepare_gate_command(tmp_path, model.save(tmp_path), {"x": X}, {"y": -X, "z": -X})
    result = cli(*gate, "--runtimes", "litert-wasm").get_result()
    assert result["status"] == "unsupported"
    assert "are one tensor" in result["message"]


def test_gate_rejects_export_profile_for_existing_model(cli, tmp_path):
    gate = prepare_gate_command(tmp_path, build_unary_model().save(tmp_path), {"x": X}, {"y": -X})
    cli(*gate, "--profile", "jax2tf").assert_refused("finished model")


@pytest.mark.slow
def test_known_bugs_mismatch_with_jax2tf_but_not_with_lowering(cli):
    cases = (f"{MODELS}/known_bugs.py::{name}" for name in ("constant_row", "fmod_signs"))
    outcome = cli("run", *cases, "--runtimes", "litert,litert-webgpu")
    assert outcome.code == 0, outcome.out
    mismatches = {
        (result["case"], result["runtime"], result["profile"])
        for result in outcome.list_results(status="mismatch")
    }
    assert mismatches == {
        ("constant_row", "litert-webgpu", "jax2tf"),
        ("fmod_signs", "litert", "jax2tf"),
        ("fmod_signs", "litert-webgpu", "jax2tf"),
    }


@slow
def test_lowering_works_around_browser_faults(cli, tmp_path):
    write_cases(
        tmp_path / "cases.py",
        """
        def outer_of(x):
            line = jnp.linspace(0, 1, 160) * x
            return jnp.outer(line, line)

        outer = case(lambda: (outer_of, (np.float32(1.5),)))
        power = case(lambda: (jnp.power, (np.float32([-2, 2, -3]), np.float32([3, 3, 2]))))
        pad = case(lambda: (lambda x: jnp.pad(x, [(0, 0), (1, 0), (0, 0)]), (floats(3, 2, 8),)))
        passed = case(lambda: (lambda x: (x, *[-x] * 2), (floats(3, 8),)))
        picked = case(lambda: (lambda x: x[:, np.array([5, 0, 5])], (floats(3, 8),)))
        bits = case(lambda: (lambda x: x & 5, (np.int32([1, 5, 6, 7, 0, 123]),)))
        """,
    )
    outcome = cli("run", "cases.py", "--runtimes", ",".join(RUNTIMES))
    assert [result["status"] for result in outcome.list_results()] == ["pass"] * 18, outcome.out


@slow
@pytest.mark.parametrize("toolchain", ["current", "legacy"])
def test_bundled_cases_pass_on_litert(tmp_path, toolchain):
    options = ["--runtimes", ",".join(RUNTIMES), "--toolchain", toolchain, "--timeout", 600]
    outcome = run_conformance(tmp_path, "run", *options)
    assert outcome.code == 0, outcome.out


@slow
@pytest.mark.parametrize("to", ["litert", "litert-jax2tf"])
def test_dynamic_shape_export_passes_gate_and_sweep(cli, tmp_path, to):
    write_cases(
        tmp_path / "cases.py",
        """
        @case(sizes={"b": [4]})
        def net(b):
            return lambda x: jnp.tanh(x @ np.tri(8, 3)), (floats(b, 8),)
        """,
    )
    assert cli("export", "cases.py", "--to", to, "--shape", "x=b,8", "--dir", "m").code == 0
    gate = cli("gate", "m", "--inputs", "m", "--expected", "m")
    assert gate.code == 0, gate.out
    assert len(gate.list_results(status="pass")) == 2, gate.out
    sweep = cli("sweep", "m", "--size", "b=1..9", "--reference", "cases.py")
    assert sweep.code == 0, sweep.out + sweep.err


@slow
@pytest.mark.parametrize("shape", ["x=7,b,4", "x=n,b,4"])
def test_scan_with_dynamic_batch_passes_gate(cli, tmp_path, shape):
    write_cases(
        tmp_path / "cases.py",
        """
        @case
        def rnn():
            def fn(x):
                return jax.lax.scan(lambda h, t: (jnp.tanh(t + h),) * 2, x[0] * 0, x)
            return fn, (floats(7, 2, 4),)
        """,
    )
    assert cli("export", "cases.py", "--to", "litert", "--shape", shape, "--dir", "m").code == 0
    gate = cli("gate", "m", "--inputs", "m", "--expected", "m")
    assert gate.code == 0, gate.out


@slow
def test_bisect_runs_each_release(cli):
    target = f"{MODELS}/known_bugs.py::lax_round"
    outcome = cli("bisect", target, "--package", "litert=2.3.0..2.4.1")
    assert outcome.code == 0, outcome.out + outcome.err
    versions = [result["versions"]["ai-edge-litert"] for result in outcome.list_results()]
    # The releases in between depend on the package index.
    assert versions[0] == "2.3.0"
    assert versions[-1] == "2.4.1"


@slow
def test_published_model_passes_in_browser(cli, tmp_path):
    install = [find_uv_bin(), "pip", "install", "--quiet", "--no-deps", "--python-version", "3.11"]
    subprocess.run([*install, "--target", tmp_path, "mediapipe==0.10.14"], check=True)
    model = tmp_path / "mediapipe/modules/face_detection/face_detection_short_range.tflite"
    outcome = cli("gate", model, "--reference", "litert", "--runtimes", "litert-wasm")
    assert outcome.code == 0, outcome.out
    assert outcome.get_statuses() == {"litert-wasm": "pass"}, outcome.out

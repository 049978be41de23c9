"""Rounding noise measured on real JAX, and the resulting verdicts."""

import json
import shutil

import numpy as np
import pytest

from conformance.io.noise import read_noise
from tests.support.cli import DATA, ROOT, run_conformance, write_cases

CASES = """
    from jax import lax

    ramp = np.linspace(1, 2, 64, dtype=np.float32)
    weights = np.random.default_rng(0).standard_normal((64, 40)).astype(np.float32)
    # Columns 3 and 30 differ in their last bits.
    weights[:, 3] += 1
    weights[:, 30] = np.nextafter(weights[:, 3], np.float32(9))
    IS_RUNTIME = "conformance.formats.jax.adapter" in sys.modules

    def planted(fn, change, *arguments):
        # The change is made in jax-jit's worker, and in no other process.
        return case(lambda: (lambda *x: change(fn(*x)) if IS_RUNTIME else fn(*x), arguments))

    def variance(x):
        return jnp.mean(x * x, 1) - jnp.mean(x, 1) ** 2

    def best(x):
        return jnp.argmax(x @ weights)

    def best_two(x):
        return lax.top_k(x @ weights, 2)[1]

    def newton(x):
        def is_moving(state):
            return jnp.abs(state[0] - state[1]).max() > 1e-7
        def step(state):
            return (state[0] + x / state[0]) / 2, state[0]
        return lax.while_loop(is_moving, step, (x, 0 * x))[0]

    def called_back(x):
        return jax.pure_callback(np.sqrt, jax.ShapeDtypeStruct((64,), np.float32), x) * 2

    def as_in_a_shader(x, y):
        return x - np.float32(y) * np.floor(x / np.float32(y))

    offset = 200 + ramp.reshape(4, 16)
    ties = np.float32([1.1, 3.3, 0.5, 3.3])
    tenth = np.float32(0.1)

    ill = case(lambda: (variance, (offset,)))
    ill_and_dead = planted(variance, jnp.zeros_like, offset)
    ill_beside_sound = case(lambda: (lambda x: (variance(x), 3 * x), (offset,)))
    ill_from_three = case(sizes={"n": [2, 3]})(
        lambda n: (lambda x: variance(x) / (1 + IS_RUNTIME) if n > 2 else 3 * x, (offset,))
    )
    square = ramp[:16].reshape(4, 4) - 1
    exponential = case(lambda: (jax.scipy.linalg.expm, (5 * square,)))
    exponential_and_off = planted(jax.scipy.linalg.expm, lambda y: 1.02 * y, 5 * square)
    cancelling = planted(variance, lambda y: y + 1e-5, offset - 195)
    cancelling_and_off = planted(variance, lambda y: y + 1e-3, offset - 195)
    tail_lost = planted(lambda x: jnp.exp(-30 * x), lambda y: y * (y > 1e-22), ramp)
    ill_halved = planted(lambda x: (variance(x), 3 * x), lambda y: (y[0] / 2, y[1]), offset - 150)
    not_a_number = planted(lambda x: jnp.sqrt(x * 0.1 * 10 - x), lambda y: y + np.nan, ramp[:1])

    def in_16_bits(dtype):
        # The runtime skips the roundings, as a compiler may.
        def fn(x):
            h = x.astype(dtype).astype(np.float32 if IS_RUNTIME else dtype)
            found = h * h + 1, jax.nn.sigmoid(4 * h), (1 + h) - h, jnp.log(1 + jnp.exp(2 * h - 3))
            return [y.astype(np.float32) for y in found]
        return case(lambda: (fn, (floats(4096),)))

    float16, bfloat16 = in_16_bits(jnp.float16), in_16_bits(jnp.bfloat16)
    rival = planted(best, lambda i: 33 - i, ramp)
    no_rival = planted(best, lambda i: 0 * i + 17, ramp)
    swapped = planted(best_two, lambda i: i[::-1], ramp)
    exact_tie = planted(jnp.argmax, lambda i: i + 2, ties)
    computed_tie = planted(lambda x: jnp.argmax(jnp.tanh(x * 0.3)), lambda i: i + 2, ties)
    near_step = planted(lambda x: jnp.ceil(x * 10).astype(int), lambda n: n + 1, tenth)
    exact_step = planted(lambda x: jnp.ceil(x * 4).astype(int), lambda n: n + 1, np.float32(0.25))
    counted = planted(lambda x: (x > 1.5).astype(float).sum() >= 32, jnp.logical_not, ramp)
    wrapped = planted(lambda x: x % 0.37, lambda y: as_in_a_shader(9 * ramp, 0.37), 9 * ramp)
    wrapped_and_off = planted(lambda x: x % 0.37, lambda y: y + 1e-4, 9 * ramp)
    exactly_wrapped = planted(lambda x: x % 0.5, lambda y: y + 1e-4, 1000 * ramp)
    converging = case(lambda: (newton, (ramp,)))
    callback = case(lambda: (called_back, (ramp,)))

    @case
    def many_kinds():
        def fn(x):
            square = x.reshape(8, 8)
            return {
                "fft": jnp.fft.rfft(x),
                "scatter": jnp.zeros(4).at[np.arange(64) % 4].add(x),
                "solve": jnp.linalg.solve(square + 3 * np.eye(8), x[:8]),
                "order": jnp.argsort(jnp.sin(x)),
                "masked": jax.nn.softmax(square + np.triu(np.full((8, 8), -1e30, "f4"))),
                "halves": (square.astype(jnp.bfloat16) @ square.astype(jnp.bfloat16)).sum(0),
                "empty": (x[:0] * 1.1).sum() + (x[:0] * 1.1),
            }
        return fn, (ramp,)
"""


@pytest.fixture(scope="module")
def jit_outcome(tmp_path_factory):
    directory = tmp_path_factory.mktemp("noise")
    write_cases(directory / "cases.py", CASES)
    return run_conformance(directory, "run", "cases.py", "--runtimes", "jax-jit")


@pytest.mark.parametrize(
    ("case", "status", "expected_text"),
    [
        ("ill", "pass", None),
        ("ill_and_dead", "unavailable", "the noise arises at sub"),
        ("ill_beside_sound", "pass", None),
        ("exponential", "pass", None),
        ("exponential_and_off", "unavailable", "too noisy"),
        ("cancelling", "pass", None),
        ("cancelling_and_off", "mismatch", "4 of 4 elements differ"),
        ("tail_lost", "mismatch", "(tail"),
        ("ill_halved", "unavailable", "4 of its 4 elements are far from the reference"),
        ("not_a_number", "mismatch", "rounding alone can make the case give NaN"),
        ("float16", "pass", None),
        ("bfloat16", "pass", None),
        ("rival", "pass", "1 near ties"),
        ("no_rival", "mismatch", "is 17"),
        ("swapped", "pass", "2 near ties"),
        ("exact_tie", "mismatch", "is 3 but should be 1"),
        ("computed_tie", "mismatch", "is 3 but should be 1"),
        ("near_step", "pass", "1 near ties"),
        ("exact_step", "mismatch", "is 2 but should be 1"),
        ("counted", "mismatch", "is False but should be True"),
        ("wrapped", "pass", None),
        ("wrapped_and_off", "mismatch", "64 of 64 elements differ"),
        ("exactly_wrapped", "mismatch", "64 of 64 elements differ"),
        ("converging", "pass", "rounding can change a branch"),
        ("callback", "pass", None),
        ("many_kinds", "pass", None),
    ],
)
def test_verdict_accounts_for_noise(jit_outcome, case, status, expected_text):
    result = jit_outcome.get_result(case=case)
    messages = " ".join([result["message"], *result["warnings"], *result["notes"]]).strip()
    assert result["status"] == status, messages
    if expected_text:
        assert expected_text in messages
    else:
        assert not messages


def test_sweep_does_not_skip_noisy_size(cli, tmp_path):
    target = f"{write_cases(tmp_path / 'cases.py', CASES)}::ill_from_three"
    outcome = cli("sweep", target, "--size", "n=2..3", "--runtimes", "jax-jit")
    assert outcome.code == 3, outcome.out
    assert "too noisy to tell" in outcome.out, outcome.out


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    """An exported case with float16 weights, whose comparison depends on its measured noise."""
    directory = tmp_path_factory.mktemp("exported")
    body = """
        weights = (np.random.default_rng(2).standard_normal((32, 1)) / 6).astype(np.float16)
        def fn(x):
            return jax.nn.sigmoid(x @ jnp.asarray(weights).astype(float) - 10)
        rare = case(lambda: (fn, (floats(16, 32),)))
    """
    write_cases(directory / "cases.py", body)
    assert (
        run_conformance(directory, "export", "cases.py", "--to", "onnx", "--dir", "rare").code == 0
    )
    return directory


def run_gate(cli, directory):
    files = ["--inputs", directory / "inputs.npz", "--expected", directory / "expected.npz"]
    return cli("gate", directory, *files).get_result()


@pytest.mark.slow
def test_gate_of_export_matches_run_verdict(export_directory, cli):
    run_output = cli(
        "run", export_directory / "cases.py", "--runtimes", "onnxruntime"
    ).get_result()["outputs"][0]
    gate_output = run_gate(cli, export_directory / "rare")["outputs"][0]
    assert gate_output["status"] == "pass"
    assert gate_output["precision"] == "float32"
    assert run_output["precision"] == "float32"
    assert run_output["share"] == pytest.approx(gate_output["share"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "change", "warning"),
    [
        ("noise.npz", None, None),
        ("noise.npz", b"PK", "is not a valid .npz file"),
        ("inputs.npz", 1, "other inputs or outputs"),
        ("expected.npz", 1, "other inputs or outputs"),
    ],
)
def test_gate_ignores_missing_corrupt_or_stale_noise(
    export_directory, cli, tmp_path, name, change, warning
):
    file = shutil.copytree(export_directory / "rare", tmp_path / "rare") / name
    if change is None:
        file.unlink()
    elif isinstance(change, bytes):
        file.write_bytes(change)
    else:
        np.savez(file, **{key: np.nextafter(x, change) for key, x in np.load(file).items()})
    result = run_gate(cli, file.parent)
    assert result["outputs"][0]["precision"] != "float32"
    if warning:
        (actual_warning,) = result["warnings"]
        assert warning in actual_warning
    else:
        assert result["warnings"] == []


def test_read_noise_loads_all_of_format_1():
    path = DATA / "formats/noise-1.npz"
    stored_entries = json.loads(np.load(path)["about"].tobytes())["noise"]
    regimes = read_noise(path).noise.regimes
    assert {(entry["regime"], entry["output"]) for entry in stored_entries} == {
        (regime, output) for regime, noises in regimes.items() for output in noises
    }
    assert {noise.kind for noise in regimes["float16"].values()} == {"sigma", "range", "ranking"}


CORRECT_MODELS_FILE = ROOT / "benchmarks/accuracy/development/honest_models.py"


@pytest.mark.slow
def test_correct_models_pass_with_note_for_near_ties(cli):
    names = ("saturated_ranking", "rare_event", "confident_loss", "long_reductions")
    targets = (f"{CORRECT_MODELS_FILE}::{name}" for name in names)
    outcome = cli("run", *targets, "--runtimes", "onnxruntime,node-wasm")
    assert outcome.code == 0, outcome.out
    assert "near ties" in str(outcome.get_result(case=names[0], runtime="onnxruntime")["notes"])


@pytest.mark.slow
def test_all_correct_models_pass(cli):
    outcome = cli("run", CORRECT_MODELS_FILE, "--runtimes", "onnxruntime,node-cpu,node-wasm")
    assert outcome.code == 0, outcome.out
    phone_options = ["--runtimes", "tfjs-webgl", "--profile", "phone"]
    assert cli("run", f"{CORRECT_MODELS_FILE}::dead_channel", *phone_options).code == 0

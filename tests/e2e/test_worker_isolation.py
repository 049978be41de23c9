"""State that a case leaves in a Python worker must not cause or hide another case's failure."""

import json
import random

import pytest

from tests.support.cli import MODELS, run_conformance, write_cases

CASES = """
    weights = np.random.default_rng(0)
    built = []

    def drawn():
        built.append(gain := weights.normal(size=3).astype(np.float32))
        assert len(built) == 1
        return lambda x: x * gain, (floats(3),)

    first_draw, second_draw = case(drawn), case(drawn)

    @case
    def meddles():
        jax.config.update("jax_numpy_rank_promotion", "raise")
        os.environ["PATCHED"] = "yes"
        jnp.sin = jnp.cos
        return jnp.exp, (floats(3),)

    @case
    def innocent():
        assert jnp.sin is not jnp.cos
        return lambda x: x + jnp.arange(3.0), (floats(2, 3),)

    @case
    def guilty():
        def fn(x):
            return x + (isinstance(x, jax.core.Tracer) and "PATCHED" not in os.environ)
        return fn, (floats(3),)
"""


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fresh")
    write_cases(directory / "cases.py", CASES)
    return run_conformance(directory, "run", "cases.py", "--runtimes", "jax-jit,onnxruntime")


@pytest.mark.slow
@pytest.mark.parametrize("case", ["first_draw", "second_draw", "meddles", "innocent"])
def test_leaked_state_causes_no_failure(outcome, case):
    assert set(outcome.get_statuses(case=case).values()) == {"pass"}, outcome.out


@pytest.mark.slow
def test_leaked_state_hides_no_failure(outcome):
    assert set(outcome.get_statuses(case="guilty").values()) == {"mismatch"}


def test_case_file_that_cannot_be_reimported_runs(cli, tmp_path):
    body = """
        import argparse
        assert not hasattr(argparse, "registered")
        argparse.registered = True
        net = case(lambda: (jnp.exp, (floats(3),)))
    """
    write_cases(tmp_path / "cases.py", body)
    result = cli("run", "cases.py", "--runtimes", "jax-jit").get_result()
    assert result["status"] == "pass"
    assert result["warnings"] == []


@pytest.mark.slow
def test_bundled_case_results_are_order_independent(cli):
    def run_and_serialize_results(*targets):
        outcome = cli("run", *targets, "--toolchain", "current", "--toolchain", "legacy")
        assert outcome.code == 0, outcome.out
        keys = ("case", "sizes", "toolchain", "runtime", "profile", "status", "gpu_calls")
        return sorted(
            json.dumps([result[key] for key in keys]) for result in outcome.list_results()
        )

    default_order_results = run_and_serialize_results()
    targets = sorted({f"{MODELS}::{json.loads(result)[0]}" for result in default_order_results})
    random.Random(0).shuffle(targets)
    assert run_and_serialize_results(*targets) == default_order_results

"""The lowering, the reference and `explain` on each release of JAX that the docs name."""

import contextlib
import functools
import random

import numpy as np
import pytest

from tests.integration.lowering.harness import (
    ALL_BACKEND_MODULES,
    CPU_ONLY_MODULES,
    list_programs,
    open_harness,
)
from tests.support.cli import HEADER_LINE_COUNT, write_cases

# Flax and its dependencies must be contemporary with the JAX release.
_OLD_FLAX_DEPENDENCIES = ("chex==0.1.90", "optax==0.2.5", "orbax-checkpoint==0.6.4")
RELEASES = {
    "0.4.30": ("legacy", ()),
    "0.4.38": ("current", ("jax==0.4.38", "flax==0.10.4", *_OLD_FLAX_DEPENDENCIES)),
    "0.6.2": ("current", ("jax==0.6.2", "flax==0.11.2")),
    "0.9.2": ("current", ("jax==0.9.2", "flax==0.12.6")),
    "0.10.2": ("current", ("jax==0.10.2", "flax==0.12.8")),
    "0.12.1": ("current", ("jax==0.12.1",)),
    "0.12.2": ("current", ("jax==0.12.2",)),
}
OLDEST, *_, NEWEST = RELEASES
PROGRAMS = list_programs(*ALL_BACKEND_MODULES, *CPU_ONLY_MODULES)
# These three programs cover the largest differences between releases.
SAMPLED_PROGRAMS = {"control.scans", "sampling.bits", "special.newer_primitives"}
SAMPLED_PROGRAMS |= set(random.Random(0).sample(PROGRAMS, 3))
# A scan with a constant, a carry and a sequence.
SCAN_CASE = """
    @case
    def totals():
        def fn(rows, gain):
            def step(total, row):
                total += gain * row
                return total, total

            return jax.lax.scan(step, jnp.zeros(2), rows, reverse=True)[1]
        return fn, (np.float32([[1, 2], [3, 4], [5, 6]]), np.float32(0.1))
"""


def get_marks(release, is_sampled=True):
    return [] if release in (OLDEST, NEWEST) and is_sampled else [pytest.mark.slow]


@pytest.fixture(scope="module")
def harness_factory(tmp_path_factory):
    """Yield a function that opens the harness for a release and closes the previous one."""
    with contextlib.ExitStack() as stack:

        @functools.lru_cache(maxsize=1)
        def open_release(release):
            stack.close()
            toolchain = RELEASES[release]
            harness = stack.enter_context(open_harness(tmp_path_factory.mktemp("logs"), *toolchain))
            assert harness.machine.ensure_toolchain(*toolchain).versions["jax"] == release
            return harness

        yield open_release


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "program"),
    [
        pytest.param(release, program, marks=get_marks(release, program in SAMPLED_PROGRAMS))
        for release in RELEASES
        for program in PROGRAMS
    ],
)
def test_export_matches_jax_on_each_release(harness_factory, release, program):
    harness_factory(release).assert_matches(program, "node-wasm")


@pytest.mark.slow
@pytest.mark.parametrize(
    "release", [pytest.param(r, marks=get_marks(r)) for r in reversed(RELEASES)]
)
def test_reference_noise_and_explain_support_scan(harness_factory, release, tmp_path):
    file = write_cases(tmp_path / "cases.py", SCAN_CASE)
    analysis = harness_factory(release).call(
        "analyze_case", {"file": str(file), "attribute": "totals"}
    )
    # A reverse cumulative sum of the rows, scaled by 0.1.
    expected = np.float32([[0.9, 1.2], [0.8, 1.0], [0.5, 0.6]])
    np.testing.assert_allclose(analysis["reference"], expected, rtol=1e-6)
    np.testing.assert_array_equal(analysis["rebuilt"], analysis["reference"])
    assert analysis["sources"]["scan"] == f"cases.py:{HEADER_LINE_COUNT + 8}"
    assert analysis["noise"]["caveat"] is None
    assert (analysis["noise"]["values"] > 0).all()
    assert (analysis["noise"]["values"] < 1e-6).all()

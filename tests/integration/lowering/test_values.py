"""Exported programs match JAX's outputs on every backend."""

import numpy as np
import pytest

from tests.integration.lowering.harness import ALL_BACKEND_MODULES, CPU_ONLY_MODULES, list_programs

# Each of these takes seconds, most of them in JAX's op-by-op reference.
SLOW_PROGRAMS = {
    "dynamic.arithmetic_on_sizes",
    "dynamic.rnn_length",
    "dynamic.transformer_batch_and_length",
    "indices.gradients",
    "large_integers.edges_of_int32",
    "layers.resizing",
    "matrices.decompositions",
    "matrices.inverses_of_any_batch",
    "matrices.solves_in_loops",
    "numbers.integer_arithmetic",
    "sampling.keys",
    "sampling.rejection",
    "sampling.varying_count",
    "sampling.whole_numbers",
    "special.incomplete",
}
RUNTIMES = [
    "node-cpu",
    "node-wasm",
    pytest.param("tfjs-webgl", marks=pytest.mark.slow),
    pytest.param("tfjs-webgpu", marks=pytest.mark.slow),
]


def build_program_params(*modules):
    names = list_programs(*modules)
    return [
        pytest.param(name, marks=[pytest.mark.slow] if name in SLOW_PROGRAMS else [])
        for name in names
    ]


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("program", build_program_params(*ALL_BACKEND_MODULES))
def test_export_matches_jax(harness, program, runtime):
    harness.assert_matches(program, runtime)


@pytest.mark.parametrize("runtime", ["node-cpu", "node-wasm"])
@pytest.mark.parametrize("program", build_program_params(*CPU_ONLY_MODULES))
def test_int32_range_and_sines_match_jax_on_cpu(harness, program, runtime):
    harness.assert_matches(program, runtime)


@pytest.mark.parametrize("runtime", ["node-cpu", "node-wasm"])
def test_unstable_sort_is_lowered_as_stable(harness, runtime):
    """JAX leaves the order of ties unspecified here, so NumPy is the reference."""
    model = harness.run_script("""
        convert_jax(lambda _, keys: jnp.argsort(keys, stable=False), {}, model_dir=MODEL_DIR,
            input_signatures=[((100,), np.int32)])
    """)
    keys = np.random.default_rng(0).integers(0, 3, 100, dtype=np.int32)
    (outputs,) = harness.run(model, runtime, [{"keys": keys}])
    assert outputs["output_0"].tolist() == np.argsort(keys, kind="stable").tolist()

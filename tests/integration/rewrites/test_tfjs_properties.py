"""Each rewrite preserves the values of random nodes, including at sizes it has not observed."""

import numpy as np
import pytest

from conformance.graph.rewrites import ObservedValues
from tests.integration.rewrites.tfjs_generators import GENERATORS, RandomSampler
from tests.integration.rewrites.tfjs_harness import BACKENDS, REWRITES, run_model
from tests.integration.rewrites.tfjs_programs import PROGRAMS
from tests.integration.rewrites.tfjs_samples import DYNAMIC_SIZES, SCOPES, ModelBuilder

# These involve more than one node, and are tested in test_tfjs_weights.py.
WEIGHT_REWRITES = {"fold_constant", "dequantise"}


def test_every_rewrite_has_generator():
    assert set(GENERATORS) | set(PROGRAMS) | WEIGHT_REWRITES == set(REWRITES)


def draw_samples(name, seed, min_count, largest_integer):
    sampler = RandomSampler([seed, *name.encode()], largest_integer)
    samples = []
    while len(samples) < min_count:
        samples += GENERATORS[name](sampler)
    return {f"sample{number}": sample for number, sample in enumerate(samples)}


def compute_expected_outputs(session, samples):
    """Return each run's expected outputs: from `reference_fn` if set, or else from node-cpu."""
    baseline = ModelBuilder()
    for key, sample in samples.items():
        if sample.reference_fn is None:
            baseline.add(key, sample)
    baseline_runs = (
        run_model(session, baseline.model, "node-cpu", *baseline.feeds)
        if baseline.outputs
        else [{}] * len(DYNAMIC_SIZES)
    )
    return [
        {
            key: outputs[key] if key in outputs else sample.compute_expected(run_index)
            for key, sample in samples.items()
        }
        for run_index, outputs in enumerate(baseline_runs)
    ]


def describe_mismatches(samples, actual, expected):
    for key, sample in samples.items():
        for size, actual_outputs, expected_outputs in zip(
            DYNAMIC_SIZES, actual, expected, strict=True
        ):
            actual_array = actual_outputs[key]
            expected_array = np.asarray(expected_outputs[key])
            label = f"{key} {sample} at {size}"
            is_float = expected_array.dtype.kind == "f"
            if (actual_array.shape, actual_array.dtype.kind) != (
                expected_array.shape,
                expected_array.dtype.kind,
            ):
                yield (
                    f"{label}: {actual_array.dtype}{actual_array.shape} for "
                    f"{expected_array.dtype}{expected_array.shape}"
                )
                continue
            if is_float:
                mismatch_mask = ~np.isclose(actual_array, expected_array, 2e-5, 2e-5, True)
            else:
                mismatch_mask = actual_array != expected_array
            if mismatch_mask.any():
                yield (
                    f"{label}: {actual_array[mismatch_mask][:4]} for "
                    f"{expected_array[mismatch_mask][:4]}"
                )


def assert_rewrite_preserves_values(
    session, name, runtimes, scopes, seed=0, min_count=24, largest_integer=2**31 - 1
):
    samples = draw_samples(name, seed, min_count, largest_integer)
    expected = compute_expected_outputs(session, samples)
    builder = ModelBuilder()
    for index, (key, sample) in enumerate(samples.items()):
        builder.add(key, sample, scopes[np.random.default_rng(index).integers(len(scopes))])
    values = {f"{key}:0": array for key, array in builder.feeds[0].items()}
    rewritten = REWRITES[name].apply(builder.model, None, ObservedValues(values))

    changed = {node.partition("/")[0] for node in rewritten.nodes}
    assert not [str(sample) for key, sample in samples.items() if key not in changed]
    mismatches = [
        f"{runtime}: {mismatch}"
        for runtime in runtimes
        for mismatch in describe_mismatches(
            samples, run_model(session, rewritten.model, runtime, *builder.feeds), expected
        )
    ]
    assert not mismatches, "\n".join(mismatches)


@pytest.mark.slow
@pytest.mark.parametrize("name", GENERATORS)
def test_rewrite_preserves_values(session, name):
    min_count = 120 if "rank" in name or name == "decompose" else 30
    assert_rewrite_preserves_values(
        session, name, ["node-cpu", "node-wasm"], SCOPES, min_count=min_count
    )


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", GENERATORS)
def test_rewritten_model_runs_on_every_backend(session, name, backend):
    assert_rewrite_preserves_values(
        session, name, [backend], ["graph"], seed=1, min_count=8, largest_integer=2**20
    )


@pytest.mark.parametrize(
    "runtime",
    ["node-cpu", *(pytest.param(backend, marks=pytest.mark.slow) for backend in BACKENDS)],
)
@pytest.mark.parametrize("name", PROGRAMS)
def test_patched_function_matches_numpy(session, name, runtime):
    sampler = RandomSampler(0, 100)
    builder = ModelBuilder()
    reference_fns = {}
    for number in range(6):
        for output_index, (tensor, reference_fn) in enumerate(
            PROGRAMS[name](sampler, builder, f"p{number}")
        ):
            key = builder.node(f"result{number}_{output_index}", "Identity", tensor)
            builder.outputs[key] = key
            reference_fns[key] = reference_fn
    rewritten = REWRITES[name].apply(builder.model, None, ObservedValues())

    assert set(rewritten.nodes) == {f"p{number}/call" for number in range(6)}
    assert not REWRITES[name].apply(rewritten.model, None, ObservedValues()).nodes
    for number, outputs in enumerate(run_model(session, rewritten.model, runtime, *builder.feeds)):
        for key, reference_fn in reference_fns.items():
            np.testing.assert_allclose(outputs[key], reference_fn(number), rtol=1e-5)

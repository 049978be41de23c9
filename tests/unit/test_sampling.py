"""Generated inputs, and the perturbed inputs that run between two runs."""

import ml_dtypes
import numpy as np
import pytest

from conformance.runner.feeds import perturb_inputs
from conformance.sampling import INPUT_DISTRIBUTIONS, generate_array, is_vacuous

SIGNED = [np.float16, ml_dtypes.bfloat16, np.float32, np.complex64, np.int8, np.int32, np.int64]


def generate_input(dtype=np.float32, name="x", shape=(20, 10), seed=0, **options):
    return generate_array(name, shape, np.dtype(dtype), seed=seed, **options)


def test_data_depends_only_on_seed_draw_and_name():
    assert np.array_equal(generate_input(), generate_input())
    others = [generate_input(seed=1), generate_input(draw_index=1), generate_input(name="y")]
    assert not any(np.array_equal(generate_input(), other) for other in others)


@pytest.mark.parametrize("dtype", SIGNED)
def test_normal_inputs_have_both_signs(dtype):
    assert (generate_input(dtype).real < 0).any()
    assert (generate_input(dtype).real > 0).any()


@pytest.mark.parametrize("distribution", INPUT_DISTRIBUTIONS["edge"])
@pytest.mark.parametrize("dtype", [*SIGNED, np.bool_, np.uint8, np.uint64])
def test_every_style_generates_finite_data_of_any_shape(dtype, distribution):
    for shape in [(), (0, 3), (20, 10)]:
        x = generate_input(dtype, shape=shape, distribution=distribution)
        assert x.shape == shape
        assert x.dtype == dtype
        assert np.isfinite(x).all()


def test_edge_inputs_have_zeros_ties_and_large_values():
    ties = generate_input(distribution="ties")
    assert {0, 0.5, 2.5, -2.5} <= set(ties.flat)
    assert np.count_nonzero(ties == 1) > 1
    assert {1e6, -1e6} <= set(generate_input(distribution="large").flat)
    assert 2**24 + 1 in generate_input(np.int32, distribution="large")
    assert 2**53 + 1 in generate_input(np.int64, distribution="large").reshape(-1).tolist()


@pytest.mark.parametrize("distribution", INPUT_DISTRIBUTIONS["edge"])
@pytest.mark.parametrize(("dtype", "bounds"), [(np.int32, (3, 50_000)), (np.float32, (0.25, 9))])
def test_inputs_respect_bounds_and_edge_styles_reach_them(dtype, bounds, distribution):
    x = generate_input(dtype, distribution=distribution, bounds=bounds)
    assert bounds[0] <= x.min() < x.max() <= bounds[1]
    assert distribution == "normal" or (x.min(), x.max()) == bounds


def test_generator_rejects_range_outside_dtype():
    with pytest.raises(ValueError, match="x is uint8"):
        generate_input(np.uint8, bounds=(0, 300))


def test_only_all_zero_or_all_nan_output_is_vacuous():
    outputs = [[0, -0.0], [np.nan, np.nan], [0, 1e-30], [np.nan, 1]]
    assert [is_vacuous(np.array(x)) for x in outputs] == [True, True, False, False]


@pytest.mark.parametrize("x", [generate_input(), np.ones(3), np.zeros(3), np.array(2.0)])
def test_perturbation_changes_floats_and_preserves_indices(x):
    perturbed_inputs = perturb_inputs({"x": x, "ids": np.arange(3)})
    assert perturbed_inputs["x"].shape == x.shape
    assert perturbed_inputs["x"].dtype == x.dtype
    assert not np.array_equal(perturbed_inputs["x"], x)
    assert perturbed_inputs["ids"].tolist() == [0, 1, 2]


def test_perturbation_reorders_integer_only_inputs():
    assert perturb_inputs({"ids": np.arange(3)})["ids"].tolist() == [2, 0, 1]
    assert perturb_inputs({"ids": np.array(3)}) is None

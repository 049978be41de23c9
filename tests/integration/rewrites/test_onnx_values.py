"""Each ONNX rewrite preserves a model's outputs, also at sizes other than the observed one."""

import numpy as np
import onnx_ir
import pytest

from conformance.formats.onnx.rewrites.registry import REWRITE_REGISTRY
from conformance.graph.rewrites import ObservedValues
from tests.integration.rewrites import onnx_generators
from tests.integration.rewrites.onnx_strategies import (
    RandomModelBuilder,
    run_model,
    save_and_load,
    write_and_check,
)

REWRITES = pytest.mark.parametrize(
    "rewrite", REWRITE_REGISTRY.rewrites, ids=lambda rewrite: rewrite.name
)


def assert_close(actual, expected, builder):
    assert actual.dtype == expected.dtype
    assert actual.shape == expected.shape
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    limits = np.finfo(expected.dtype)
    rtol = float(limits.eps) * min(
        builder.tolerance_in_epsilons, 4 if expected.dtype == np.float16 else np.inf
    )
    peak = float(abs(expected[np.isfinite(expected)]).max(initial=1))
    if builder.is_tolerance_elementwise:
        atol = float(limits.smallest_normal) if rtol else 0.0
    else:
        atol = rtol * peak
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)


def check_random_model(rewrite, seed, directory):
    """Check `rewrite` on the model generated from `seed`, and return whether it applied."""
    builder = RandomModelBuilder(seed)
    original, values = builder.build_model(getattr(onnx_generators, rewrite.name)(builder))
    model = save_and_load(original, directory)
    proto_before = onnx_ir.to_proto(model.ir_model)
    result = rewrite.apply(model, None, ObservedValues(values if seed % 2 else {}))
    assert onnx_ir.to_proto(model.ir_model) == proto_before
    if not result.nodes:
        return False
    assert set(result.nodes) <= set(values)
    rewritten = write_and_check(result.model, directory)
    assert rewritten.graph.input == original.graph.input
    assert rewritten.graph.output == original.graph.output
    assert rewritten.opset_import == original.opset_import
    assert rewritten.graph.node != proto_before.graph.node
    for feed in builder.feeds:
        for actual, expected in zip(
            run_model(rewritten, feed), run_model(original, feed), strict=True
        ):
            assert_close(actual, expected, builder)
    return True


def check_seeds(rewrite, seeds, directory):
    applied_count = 0
    for seed in seeds:
        try:
            applied_count += check_random_model(rewrite, seed, directory)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert applied_count >= len(seeds) // 8


@REWRITES
def test_rewrite_preserves_outputs(rewrite, tmp_path):
    check_seeds(rewrite, range(24), tmp_path)


@pytest.mark.slow
@REWRITES
def test_rewrite_preserves_outputs_on_more_seeds(rewrite, tmp_path):
    check_seeds(rewrite, range(24, 200), tmp_path)


def test_rewrites_have_unique_names_and_sentence_reasons():
    rewrites = [*REWRITE_REGISTRY.rewrites, REWRITE_REGISTRY.restore]
    assert len({rewrite.name for rewrite in rewrites}) == len(rewrites)
    for rewrite in rewrites:
        assert rewrite.reason[0].isupper(), rewrite.name
        assert rewrite.reason.endswith("."), rewrite.name

"""Exports on float16 textures: correct where possible, and otherwise with a warning."""

from pathlib import Path

import numpy as np
import pytest

from tests.integration.lowering.harness import build_conversion_script

CASES = Path(__file__).with_name("phone_cases.py")
LONG_ROWS = "((2, 3000), np.float32)"
SQUARE = "((4, 4), np.float32)"
CONSTANT_WARNING = "constant past 65504"
INDEX_WARNING = "rounds indices past 2048"


def test_masks_and_large_indices_are_correct_on_float16_textures(harness):
    model = harness.run_script("""
        def apply_fn(_, x):
            masked = jnp.where(x > 0, x, np.finfo(np.float32).min)
            weights = jax.nn.softmax(masked)
            return weights, weights.argmax(), *lax.top_k(masked * 2, 3), x.astype(np.int32)
        convert_jax(apply_fn, {}, input_signatures=[((5000,), np.float32)], model_dir=MODEL_DIR)
    """)
    x = np.zeros(5000, np.float32)
    x[[2049, 4099]] = 7.5
    (outputs,) = harness.run(model, "tfjs-webgl", [{"x": x}], WEBGL_FORCE_F16_TEXTURES=True)
    weights, argmax, values, indices, truncated = (array.tolist() for array in outputs.values())
    assert weights == (x / 15).tolist()
    assert truncated == x.astype(int).tolist()
    assert argmax == 2049
    assert indices == [2049, 4099, 0]
    assert values[:2] == [15, 15]
    assert model.warnings == []


@pytest.mark.slow
def test_phone_cases_pass_without_warning(cli):
    cases = ("masks", "masks_elsewhere", "long_rows", "spectrum")
    options = ("--toolchain", "current", "--runtimes", "tfjs-webgl", "--profile", "phone")
    outcome = cli("run", CASES, *options)
    assert outcome.code == 0, outcome.out + outcome.err
    assert outcome.get_statuses("case", profile="phone") == dict.fromkeys(cases, "pass")
    assert "many phones" not in outcome.out


@pytest.mark.parametrize(
    ("function", "signature", "expected_text"),
    [
        ("jnp.where(x > 0, x, -1e9)", SQUARE, CONSTANT_WARNING),
        ("jax.nn.log_softmax(jnp.where(x > 0, x, -np.inf))", SQUARE, CONSTANT_WARNING),
        ("jax.nn.softmax(jnp.where(x > 0, x, -1e9) / 0.1)", SQUARE, CONSTANT_WARNING),
        (
            "jax.nn.softmax(sum(jnp.where(x > at, 0, -1e9) for at in range(3)))",
            SQUARE,
            CONSTANT_WARNING,
        ),
        ("jnp.where(x > 0, x, -1e9) > -5e4", SQUARE, CONSTANT_WARNING),
        ("jnp.where(x > 0, x, -1e9).max(1) < -1e8", SQUARE, CONSTANT_WARNING),
        ("jnp.isfinite(jnp.where(x > 0, x, -np.inf))", SQUARE, CONSTANT_WARNING),
        (
            "jnp.where(x < 1, jnp.where(x > 0, x, -1e9), -np.inf).argmax(1)",
            SQUARE,
            CONSTANT_WARNING,
        ),
        ("jnp.tanh(x * 1e6)", SQUARE, CONSTANT_WARNING),
        ("jnp.tanh(x @ np.diag(np.float32([1, 2, 3, 1e5])))", SQUARE, CONSTANT_WARNING),
        (
            "lax.fori_loop(0, 2, lambda _, y: y + jnp.where(x > 0, 0, 1e9), x)",
            SQUARE,
            CONSTANT_WARNING,
        ),
        ("jnp.where(x[:, 0] > 0, x.argmax(1), 0)", LONG_ROWS, INDEX_WARNING),
        ("lax.top_k(x, 2)[1].astype(np.float32) @ x", LONG_ROWS, INDEX_WARNING),
        ("x[0, x[1, :2].astype(np.int32)]", LONG_ROWS, INDEX_WARNING),
        ("jnp.argsort(x)", LONG_ROWS, INDEX_WARNING),
        ("x.argmax()", "((100_000,), np.float32)", INDEX_WARNING),
        ("x & 5", "((4,), np.int32)", "bit operations"),
        ("jax.random.bits(jax.random.key(x), (), np.uint8)", "((), np.int32)", "jax.random"),
    ],
)
def test_float16_unsafe_export_warns_with_source_line(harness, function, signature, expected_text):
    (warning,) = harness.run_script(
        build_conversion_script(f"lambda x: {function}", signature)
    ).warnings
    assert "float16 textures" in warning
    assert expected_text in warning
    assert warning.endswith("(/home/someone/script.py:2)")


def test_mask_in_weights_gets_substitute(harness):
    model = harness.run_script("""
        convert_jax(lambda bias, x: jax.nn.softmax(x + bias), np.float32([0, 0, -1e9]),
            input_signatures=[((3,), np.float32)], model_dir=MODEL_DIR)
    """)
    assert model.warnings == []
    assert model.find_nodes("SparseToDense")


def test_model_without_masks_has_no_float16_probe(harness):
    model = harness.run_script(
        build_conversion_script("lambda x: jax.nn.softmax(x).argmax(1)", SQUARE)
    )
    assert model.warnings == []
    assert not model.find_nodes("SparseToDense", "TopKV2")

"""Sampling, spectra and bfloat16, through `conformance run`, with its own reference and noise."""

from tests.support.cli import write_cases

CASES = """
    weights = np.random.default_rng(0).standard_normal((8, 5), np.float32)

    @case(ranges={"seed": (0, 9999)})
    def sampler():
        def fn(x, seed):
            jitter = jax.random.normal(jax.random.key(4), x.shape)
            return jax.random.categorical(jax.random.key(seed), (x + jitter) @ weights)
        return fn, (floats(10, 8), jax.ShapeDtypeStruct((), np.int32))

    @case
    def spectrum():
        return lambda x: jnp.abs(jnp.fft.rfft(x * jnp.hamming(96))) ** 2, (floats(5, 96),)

    @case
    def halves():
        def fn(x):
            hidden = x.astype(jnp.bfloat16) @ weights.astype(jnp.bfloat16)
            return jax.nn.silu(hidden).astype(np.float32)
        return fn, (floats(6, 8),)
"""


def test_run_passes_sampling_fft_and_bfloat16_cases(cli, tmp_path):
    cases = write_cases(tmp_path / "cases.py", CASES)
    outcome = cli("run", cases, "--toolchain", "current", "--runtimes", "node-cpu")
    assert outcome.get_statuses("case") == dict.fromkeys(("sampler", "spectrum", "halves"), "pass")
    assert "tfjs has no bfloat16, so the model computes in float32" in outcome.out

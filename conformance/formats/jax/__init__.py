"""The `jax` format: a case run under `jax.jit`, without an export."""

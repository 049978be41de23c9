"""Lowering of a jaxpr to TensorFlow ops and to a tfjs graph model. See docs/lowering.md."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from conformance.formats.tfjs.convert_jax import convert_jax

__all__ = ["convert_jax"]


def __getattr__(name: str) -> Any:
    # Import lazily: the CLI imports provenance.py without JAX or TensorFlow installed.
    if name == "convert_jax":
        from conformance.formats.tfjs.convert_jax import convert_jax

        return convert_jax
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

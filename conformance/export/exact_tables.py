"""Detection of weights that are constant tables of the lowering rather than user weights."""

from conformance.export.lowering.provenance import source_of


def must_stay_exact(weight: str) -> bool:
    """Return whether `weight` names a DFT matrix, which quantization would make inaccurate."""
    source = source_of(weight)
    return source is not None and source.primitive == "fft"

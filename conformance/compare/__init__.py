"""Comparison of actual and expected arrays. docs/comparison.md specifies the rule."""

from conformance.compare.tolerances import Tolerance
from conformance.compare.verdict import compare

__all__ = ["Tolerance", "compare"]

"""Reevaluating a case with random rounding errors, to measure their effect on its outputs."""

"""The rounding noise of each element of an output, as measured on a case or a graph."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Literal

from conformance.artifacts import Array

# In standard deviations: a float's tolerance, and the distance within which a tie may flip.
ALLOWED_SIGMAS = 12
REACHABLE_SIGMAS = 6
NOISE_DRAW_COUNT = 16

# The rounding mode that simulates each precision class in a jaxpr.
ROUNDING_MODE_BY_CLASS = {
    "float32": "float32",
    "tf32": "tf32",
    "gpu-trigonometry": "gpu-trigonometry",
    "float16-weights": "float16",
    "f16-textures": "float16",
    "float16": "float16",
    "bfloat16": "bfloat16",
}
REFERENCE_REGIME = "own"

NoiseKind = Literal["sigma", "range", "choice", "ranking"]


@dataclass(frozen=True)
class Noise:
    """One output's noise. By `kind`, `values` holds:

    - sigma: each float's standard deviation, or a scalar for all elements;
    - range: the minimum integer values, stacked with the maximum values;
    - choice: alternative outputs; each element may take its value from any of them;
    - ranking: like choice, but a row may not contain duplicates.
    """

    kind: NoiseKind
    values: Array
    # Whether some rounding was not measured, so the rule on values alone also applies.
    is_partial: bool = False
    # The reason for `is_partial`, if it should be shown to the user.
    caveat: str | None = None
    # The op at which most of the noise arises, if known.
    source_op: str | None = None
    # Whether it was measured on the model's graph, and not on a JAX case.
    is_from_graph: bool = False


NoiseByOutput = dict[str, Noise]


@dataclass
class MeasuredNoise:
    """A sample's noise in each rounding regime that has been measured."""

    # The rounding modes that affect this function's outputs.
    traits: Collection[str] = ()
    regimes: dict[str, NoiseByOutput] = field(default_factory=dict)

    def select_regime(self, classes: Iterable[str]) -> str:
        """Return the key in `regimes` for a route with these precision classes."""
        traits = {
            ROUNDING_MODE_BY_CLASS[name] for name in classes if name in ROUNDING_MODE_BY_CLASS
        } & set(self.traits)
        return "+".join(sorted(traits)) or REFERENCE_REGIME

    def get_output_noise(self, classes: Iterable[str]) -> NoiseByOutput:
        """Return each output's noise for these precision `classes`; empty if not measured."""
        return self.regimes.get(self.select_regime(classes), {})

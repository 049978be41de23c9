"""Generation of samples beyond those of the report, to detect incorrect rewrites."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from conformance.artifacts import Array, BoundModel, Tensors, get_dtype_kind, is_inexact
from conformance.errors import StepError
from conformance.runner.providers import Reference
from conformance.runner.resized_inputs import iter_resized_inputs, list_dynamic_axes
from conformance.runner.sample import Sample
from conformance.sampling import MAX_DRAWS, generate_array, is_blank, resize_with_variation

Shapes = Mapping[str, Sequence[int]]
_MAX_RESIZED_SAMPLES = 3
_JITTER = 0.05


class ExtraSampleGenerator:
    """Generates samples modeled on `base_sample`, with expected outputs from `reference`."""

    def __init__(
        self, base_sample: Sample, model: BoundModel, reference: Reference, seed: int
    ) -> None:
        self._base_sample = base_sample
        self._model = model
        self._reference = reference
        self._seed = seed
        self._draw_count = 0

    def get_base_shapes(self) -> Shapes:
        return {name: array.shape for name, array in self._base_sample.inputs.items()}

    def generate_resized(self) -> list[Sample]:
        """Return samples at a larger, a smaller and the next smaller size, where supported."""
        inputs = self._base_sample.inputs
        sizes = [
            {name: array.shape for name, array in resized.items()}
            for resized in iter_resized_inputs(inputs, list_dynamic_axes(self._model, inputs))
        ]
        samples = list(filter(None, map(self.generate_in_range, sizes)))
        sorted_samples = sorted(
            samples, key=lambda sample: sum(array.size for array in sample.inputs.values())
        )
        selected_samples = (*sorted_samples[-1:], *sorted_samples[:1], *samples[-1:])
        return list({id(sample): sample for sample in selected_samples}.values())[
            :_MAX_RESIZED_SAMPLES
        ]

    def generate_in_range(self, shapes: Shapes) -> Sample | None:
        """Return a sample within the base sample's value ranges, which every runtime must pass."""
        was_finite = _is_finite(self._base_sample.expected)
        samples = filter(None, map(self._compute_sample, self._iter_candidate_inputs(shapes)))
        return next(
            (sample for sample in samples if _is_finite(sample.expected) or not was_finite), None
        )

    def generate_normal(self, shapes: Shapes) -> Sample | None:
        """Return a sample with normally distributed floats, ignoring the base sample's ranges."""
        inputs = self._resize_inputs(shapes)
        float_names = [name for name, array in inputs.items() if is_inexact(array.dtype)]
        if not float_names:
            return None
        for _ in range(MAX_DRAWS):
            if sample := self._compute_sample(
                inputs
                | {name: self._generate_array(name, inputs[name], None) for name in float_names}
            ):
                return sample
        return None

    def _iter_candidate_inputs(self, shapes: Shapes) -> Iterator[Tensors]:
        """Yield increasingly conservative inputs: all random, random floats, then scaled floats.

        An integer input may be a size, and a float matrix may need to keep its structure.
        """
        inputs = self._resize_inputs(shapes)
        random_inputs = {
            name: self._generate_array(name, array, _get_finite_range(array))
            for name, array in inputs.items()
        }
        float_names = [name for name, array in inputs.items() if is_inexact(array.dtype)]
        yield random_inputs
        if len(float_names) < len(inputs):
            yield inputs | {name: random_inputs[name] for name in float_names}
        yield inputs | {
            name: np.asarray(inputs[name] * (1 - _JITTER), inputs[name].dtype)
            for name in float_names
        }

    def _resize_inputs(self, shapes: Shapes) -> Tensors:
        return {
            name: resize_with_variation(array, shapes[name])
            for name, array in self._base_sample.inputs.items()
        }

    def _generate_array(self, name: str, template: Array, bounds: Sequence[float] | None) -> Array:
        self._draw_count += 1
        return generate_array(
            name,
            template.shape,
            template.dtype,
            seed=self._seed,
            draw_index=self._draw_count,
            bounds=bounds,
        )

    def _compute_sample(self, inputs: Tensors) -> Sample | None:
        try:
            sample = self._reference.compute_sample(inputs)
        except StepError as error:
            if error.status == "unavailable":
                raise
            return None
        is_informative = not all(map(is_blank, sample.expected.values()))
        return replace(sample, is_generated=True) if is_informative else None


def _get_finite_range(array: Array) -> tuple[float, float] | None:
    if get_dtype_kind(array.dtype) not in ("float", "integer"):
        return None
    finite = array[np.isfinite(array)]
    return (finite.min().item(), finite.max().item()) if finite.size else None


def _is_finite(tensors: Tensors) -> bool:
    return all(np.isfinite(array).all() for array in tensors.values())

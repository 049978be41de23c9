"""Convert tensors between a sample's names and dtypes and a model's."""

import numpy as np

from conformance.artifacts import (
    Array,
    BoundModel,
    Tensors,
    find_unrepresentable_value,
    get_dtype_kind,
    is_inexact,
    parse_dtype,
)
from conformance.errors import StepError, UnsupportedError
from conformance.formats.registry import FORMATS

# Below 1, so that a value stays within most domains that it was in.
_PERTURBATION_GAIN = 0.75
_ZERO_REPLACEMENT = 0.5


def build_feed(model: BoundModel, inputs: Tensors) -> Tensors:
    """Return `inputs` under the model's names, cast to its dtypes where those differ."""
    artifact = model.artifact
    ports = {port.name: port for port in (*artifact.inputs, *artifact.optional_inputs)}
    feed = {}
    for sample_name, model_name in model.inputs.items():
        if model_name not in ports or (
            sample_name not in inputs and ports[model_name] not in artifact.inputs
        ):
            continue
        array = inputs[sample_name]
        model_dtype = None if ports[model_name].is_text else ports[model_name].dtype
        if (
            model_dtype
            and get_dtype_kind(array.dtype) == "complex"
            and not model_dtype.startswith("complex")
        ):
            array = np.stack([array.real, array.imag], axis=-1)
        if (
            model_dtype
            and model_dtype != array.dtype.name
            and not FORMATS[artifact.format].get_runtime_dtype
        ):
            overflowing_value = find_unrepresentable_value(array, parse_dtype(model_dtype))
            if overflowing_value is not None:
                message = (
                    f"the model takes {model_name} as {model_dtype}, too narrow for "
                    f"{overflowing_value}"
                )
                raise UnsupportedError(message, "load")
            array = array.astype(parse_dtype(model_dtype))
        feed[model_name] = array
    if missing_names := [
        port.name for port in artifact.inputs if port.name not in feed and port.tensor != ""
    ]:
        raise StepError(
            f"the model takes {', '.join(missing_names)}, which the case lacks", "export"
        )
    return feed


def perturb_inputs(feed: Tensors) -> Tensors | None:
    """Return different valid inputs for the same model, or None if `feed` cannot be perturbed.

    Integers may be indices or shapes, so they are only reordered, and only if there are no floats.
    """
    float_names = {name for name, array in feed.items() if is_inexact(array.dtype)}

    def perturb_array(name: str, array: Array) -> Array:
        if name in float_names and not array.any():
            return np.full_like(array, _ZERO_REPLACEMENT)
        if name in float_names:
            return np.asarray(np.roll(array, 1) * _PERTURBATION_GAIN).astype(array.dtype)
        return array if float_names else np.asarray(np.roll(array, 1))

    perturbed_inputs = {name: perturb_array(name, array) for name, array in feed.items()}
    return (
        None
        if all(is_bitwise_equal(perturbed_inputs[name], feed[name]) for name in feed)
        else perturbed_inputs
    )


def is_bitwise_equal(first: Array, second: Array) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    first_bytes, second_bytes = (
        np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in (first, second)
    )
    return np.array_equal(first_bytes, second_bytes)


def to_sample_outputs(model: BoundModel, expected: Tensors, model_outputs: Tensors) -> Tensors:
    """Return `model_outputs` under the sample's names."""
    model_names = {
        sample_name: model_name
        for sample_name, model_name in model.outputs.items()
        if model_name in model_outputs
    }
    return {
        sample_name: _unpack_complex(model_outputs[model_name], expected[sample_name])
        for sample_name, model_name in model_names.items()
    }


def _unpack_complex(actual: Array, expected: Array) -> Array:
    """Return `actual` as complex numbers if it encodes the complex `expected` as float pairs.

    onnxruntime has no complex numbers, so jax2onnx represents them by a last axis of two floats.
    """
    kinds = get_dtype_kind(actual.dtype), get_dtype_kind(expected.dtype)
    if kinds != ("float", "complex") or actual.shape != (*expected.shape, 2):
        return actual
    complex_array = np.empty(expected.shape, np.result_type(actual.dtype, np.complex64))
    complex_array.real, complex_array.imag = actual[..., 0], actual[..., 1]
    return complex_array

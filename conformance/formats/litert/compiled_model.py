"""LiteRT's CompiledModel API, which loads external weights. The Interpreter API does not."""

import math
import re
from typing import Any

from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.cpu_kernel_mode import CpuKernelMode
from ai_edge_litert.cpu_options import CpuOptions
from ai_edge_litert.options import Options

from conformance.artifacts import Tensors
from conformance.errors import UnsupportedError
from conformance.formats.litert.flatbuffer import Flatbuffer, get_tensor_shape
from conformance.formats.litert.signatures import Signature

_SUPPORTED_DTYPES = ("float32", "float16", "int64", "int32", "int8", "uint8", "bool")
_MESSAGE_PREFIX = "external weights need LiteRT's CompiledModel, which"
_CANNOT_RESIZE_MESSAGE = (
    f"{_MESSAGE_PREFIX} cannot return an output whose shape depends on the input's values"
)
_OUTPUT_RESIZED_PATTERN = re.compile(
    "Failed to set custom allocation for output|Insufficient buffer size"
)
# Keyed by the name of the Interpreter's OpResolverType.
_KERNEL_MODES = {
    "AUTO": None,
    "BUILTIN_WITHOUT_DEFAULT_DELEGATES": CpuKernelMode.BUILTIN,
    "BUILTIN_REF": CpuKernelMode.REFERENCE,
}


class CompiledSignature:
    """One signature of a model, compiled for the CPU."""

    def __init__(self, flatbuffer: Flatbuffer, signature: Signature, kernels: str) -> None:
        for port in (*signature.inputs, *signature.outputs):
            if port.dtype not in _SUPPORTED_DTYPES:
                raise UnsupportedError(
                    f"{_MESSAGE_PREFIX} has no {port.dtype} buffer for {port.name}"
                )
        options = Options(cpu_options=CpuOptions(kernel_mode=_KERNEL_MODES[kernels]))
        self._model = CompiledModel.from_file(str(flatbuffer.source.path), options=options)
        self._signature = signature
        self._signature_index = (
            self._model.get_signature_index(signature.key) if signature.key else 0
        )
        tensors = flatbuffer.subgraphs[signature.subgraph_index].tensors
        self._dynamic_inputs = {
            port.name
            for port in signature.inputs
            if None in get_tensor_shape(tensors[port.tensor_index])
        }

    def infer(self, feed: Tensors) -> Tensors:
        model = self._model
        signature = self._signature
        inputs = signature.inputs
        outputs = signature.outputs
        if signature.key:
            port_names = model.get_signature_list()[signature.key]
            inputs = sorted(inputs, key=lambda port: port_names["inputs"].index(port.name))
            outputs = sorted(outputs, key=lambda port: port_names["outputs"].index(port.name))
        for index, port in enumerate(inputs):
            if port.name in self._dynamic_inputs:
                model.resize_input_tensor(index, feed[port.name].shape, self._signature_index)
        input_buffers = model.create_input_buffers(self._signature_index)
        output_buffers = model.create_output_buffers(self._signature_index)
        for port, buffer in zip(inputs, input_buffers, strict=True):
            buffer.write(port.quantize(feed[port.name]))
        shapes = _get_shapes(output_buffers)
        try:
            model.run_by_index(self._signature_index, input_buffers, output_buffers)
            # A run may resize an output without an error, which only new buffers reveal.
            shapes_after_run = _get_shapes(model.create_output_buffers(self._signature_index))
        except RuntimeError as error:
            if _OUTPUT_RESIZED_PATTERN.search(str(error)):
                raise UnsupportedError(_CANNOT_RESIZE_MESSAGE) from error
            raise
        if shapes_after_run != shapes:
            raise UnsupportedError(_CANNOT_RESIZE_MESSAGE)
        return {
            port.name: port.dequantize(buffer.read(math.prod(shape), port.dtype).reshape(shape))
            for port, buffer, shape in zip(outputs, output_buffers, shapes, strict=True)
        }


def _get_shapes(buffers: list[Any]) -> list[list[int]]:
    return [buffer.get_tensor_details()["shape"] for buffer in buffers]

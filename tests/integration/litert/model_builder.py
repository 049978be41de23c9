"""A builder of small .tflite models."""

import numpy as np

from conformance.formats.litert.flatbuffer import (
    add_tensor,
    build_empty_flatbuffer,
    build_operator,
    schema,
    serialize_flatbuffer,
)


def build_options(kind, **fields):
    op_options = getattr(schema, f"{kind}OptionsT")()
    vars(op_options).update(fields)
    return getattr(schema.BuiltinOptions, f"{kind}Options"), op_options


class SubgraphBuilder:
    """Builds one subgraph: in the model of the builder `sibling`, or else in a new model."""

    def __init__(self, sibling=None):
        self.tree = sibling.tree if sibling else build_empty_flatbuffer()
        if sibling:
            self.tree.subgraphs += build_empty_flatbuffer().subgraphs
        self.index = len(self.tree.subgraphs) - 1
        self.graph = self.tree.subgraphs[-1]

    def tensor(self, name, example, *, holds=False, scale=None, zero=0, **fields):
        tensor_index = add_tensor(self.tree, self.graph, name, np.asarray(example), constant=holds)
        vars(self.graph.tensors[tensor_index]).update(fields)
        if scale:
            quantization = self.graph.tensors[tensor_index].quantization = (
                schema.QuantizationParametersT()
            )
            quantization.scale = [scale]
            quantization.zeroPoint = [zero]
        return tensor_index

    def input(self, name, example, **fields):
        self.graph.inputs.append(self.tensor(name, example, **fields))
        return self.graph.inputs[-1]

    def constant(self, name, array, **fields):
        return self.tensor(name, array, holds=True, **fields)

    def add(self, op, inputs, outputs, op_options=None, version=1):
        operator = build_operator(self.tree, op, inputs, outputs, version)
        self.graph.operators.append(operator)
        if op_options:
            operator.builtinOptionsType, operator.builtinOptions = op_options

    def op(self, op, inputs, name, example, op_options=None, version=1, **fields):
        output_index = self.tensor(name, example, **fields)
        self.add(op, inputs, [output_index], op_options, version)
        return output_index

    def dense(self, x, weight, name, example):
        return self.op(
            "FULLY_CONNECTED", [x, weight, -1], name, example, build_options("FullyConnected"), 6
        )

    def set_outputs(self, *outputs):
        self.graph.outputs = list(outputs)
        return self

    def add_signature(self, key):
        signature = schema.SignatureDefT()
        signature.signatureKey = key
        signature.subgraphIndex = self.index
        signature.inputs, signature.outputs = (
            [
                schema.TensorMapT(self.graph.tensors[tensor_index].name, tensor_index)
                for tensor_index in tensor_indices
            ]
            for tensor_indices in (self.graph.inputs, self.graph.outputs)
        )
        self.tree.signatureDefs = [*(self.tree.signatureDefs or ()), signature]
        return self

    def save(self, directory, name="model.tflite"):
        (directory / name).write_bytes(serialize_flatbuffer(self.tree))
        return directory / name

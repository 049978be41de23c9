"""Models that several tests of LiteRT.js share."""

import numpy as np

from conformance.formats.litert.flatbuffer import schema
from tests.integration.litert.model_builder import SubgraphBuilder, build_options

X = np.arange(1, 13, dtype=np.float32).reshape(4, 3) / 4


def build_single_op_model(op, x=X, y=X, constant=None, **fields):
    """Build `y = op(x)` or `y = op(x, constant)`. `fields` are set on both `x` and `y`."""
    model = SubgraphBuilder()
    operands = [model.input("x", x, **fields)]
    if constant is not None:
        operands.append(model.constant("c", constant))
    return model.set_outputs(model.op(op, operands, "y", y, **fields))


def build_negation_model(example=X, **fields):
    return build_single_op_model("NEG", example, example, **fields)


def build_two_signature_model():
    """Build `square`, and `minus`, which returns `b - a` and `-b` and reverses its port order."""
    minus = SubgraphBuilder()
    square = SubgraphBuilder(minus)
    b = minus.input("b", X)
    a = minus.input("a", X[0])
    minus.set_outputs(minus.op("SUB", [b, a], "rest", X), minus.op("NEG", [b], "negated", X))
    (signature,) = minus.add_signature("minus").tree.signatureDefs
    signature.inputs.reverse()
    signature.outputs.reverse()
    return square.set_outputs(
        square.op("SQUARE", [square.input("a", X[0])], "out", X[0])
    ).add_signature("square")


def build_quantized_model(dtype=np.uint8):
    """Build a quantized transpose with scale 0.25 and zero point 8."""
    quantized_x = X.astype(dtype)
    return build_single_op_model(
        "TRANSPOSE", quantized_x, quantized_x.T, np.int32([1, 0]), scale=0.25, zero=8
    )


def build_stateful_model():
    """Build a model that adds `x` to a zero-initialized variable, and returns the sum."""

    def add_variable_handle(body):
        op_options = build_options("VarHandle", container="", sharedName="v")
        tensor_type = schema.TensorType.RESOURCE
        return body.op("VAR_HANDLE", [], "handle", np.int32(0), op_options, type=tensor_type)

    model = SubgraphBuilder()
    initializer = SubgraphBuilder(model)
    initializer.add(
        "ASSIGN_VARIABLE",
        [add_variable_handle(initializer), initializer.constant("zeros", 0 * X)],
        [],
    )
    model.add("CALL_ONCE", [], [], build_options("CallOnce", initSubgraphIndex=initializer.index))
    variable = add_variable_handle(model)
    old_value = model.op("READ_VARIABLE", [variable], "before", X)
    total = model.op("ADD", [old_value, model.input("x", X)], "total", X)
    model.add("ASSIGN_VARIABLE", [variable, total], [])
    return model.set_outputs(model.op("READ_VARIABLE", [variable], "y", X))


def build_out_of_bounds_model():
    """Build a GATHER that loads, but fails when it is invoked."""
    return build_single_op_model("GATHER", X, X[:1], np.int32([9]))


def build_constant_vector_model():
    """Build a MUL by a constant vector, of which WebGPU reads only the first element."""
    model = SubgraphBuilder()
    factors = np.float32([2, 3, 4, 5])
    return model.set_outputs(
        model.op("MUL", [model.constant("c", factors), model.input("x", factors)], "y", factors)
    )

"""Lowering of `dot_general` to one matrix product. wasm has no Einsum kernel."""

from conformance.export.lowering import layout
from conformance.export.lowering import pointwise as pw
from conformance.export.lowering.dimensions import count_elements
from conformance.export.lowering.dtypes import FLOAT, LoweringError, get_storage_dtype
from conformance.export.lowering.equation import Equation, Rule
from conformance.export.lowering.graph import emit
from conformance.export.lowering.rules.reductions import reduce
from conformance.export.lowering.values import Value, full, wrap_tensor


def _lower_dot_general(eqn: Equation, x: Value, y: Value) -> Value:
    (x_contracting, y_contracting), (x_batch, y_batch) = eqn["dimension_numbers"]
    x_free = [axis for axis in range(x.rank) if axis not in (*x_contracting, *x_batch)]
    y_free = [axis for axis in range(y.rank) if axis not in (*y_contracting, *y_batch)]
    batch_size, row_count, contraction_size = (
        count_elements([x.shape[a] for a in axes]) for axes in (x_batch, x_free, x_contracting)
    )
    column_count = count_elements([y.shape[axis] for axis in y_free])
    dtype = get_storage_dtype(eqn.dtype)
    if dtype != FLOAT and FLOAT in (x.dtype, y.dtype):
        raise LoweringError(f"it multiplies floats into {eqn.dtype}; cast the product instead")
    if contraction_size == 0:
        return full(eqn.shape, 0, dtype)
    x = layout.transpose(pw.cast(x, dtype), [*x_batch, *x_free, *x_contracting])
    y = pw.cast(y, dtype)

    # MatMul supports only floats, and would round a sum of integers.
    if dtype != FLOAT or contraction_size == 1:
        y = layout.transpose(y, [*y_batch, *y_free, *y_contracting])
        terms = pw.multiply(
            x.reshape((batch_size, row_count, 1, contraction_size)),
            y.reshape((batch_size, 1, column_count, contraction_size)),
        )
        return reduce("Sum", terms, [3]).reshape(eqn.shape)

    y = layout.transpose(y, [*y_batch, *y_contracting, *y_free])
    if batch_size == 1:
        product = emit(
            "MatMul",
            a=x.to_tensor((row_count, contraction_size)),
            b=y.to_tensor((contraction_size, column_count)),
        )
        return wrap_tensor(product, (row_count, column_count), eqn.shape)
    left = x.to_tensor((batch_size, row_count, contraction_size))
    right = y.to_tensor((batch_size, contraction_size, column_count))
    return wrap_tensor(
        emit("BatchMatMulV2", x=left, y=right), (batch_size, row_count, column_count), eqn.shape
    )


RULES: dict[str, Rule] = {"dot_general": _lower_dot_general}

"""Lowering of `conv_general_dilated` to 2D channels-last convolutions."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from conformance.export.lowering import layout, target
from conformance.export.lowering import pointwise as pw
from conformance.export.lowering.dimensions import emit_shape, is_empty, is_static
from conformance.export.lowering.dtypes import FLOAT, LoweringError, get_storage_dtype
from conformance.export.lowering.equation import Equation, Rule
from conformance.export.lowering.graph import emit
from conformance.export.lowering.values import Value, full, wrap_tensor
from conformance.export.lowering.window_geometry import WindowAxis


def _lower_conv_general_dilated(eqn: Equation, x: Value, kernel: Value) -> Value:
    if get_storage_dtype(eqn.dtype) != FLOAT:
        raise LoweringError(
            f"{target.get_current_target().name} convolves only floats; cast to float32"
        )
    if is_empty(x.shape) or is_empty(kernel.shape):
        return full(eqn.shape, 0, FLOAT)
    x_axes, kernel_axes, result_axes = eqn["dimension_numbers"]
    x = layout.transpose(pw.cast(x, FLOAT), [x_axes[0], *x_axes[2:], x_axes[1]])
    kernel = layout.transpose(pw.cast(kernel, FLOAT), [*kernel_axes[2:], *kernel_axes[1::-1]])
    fields = eqn["rhs_dilation"], eqn["window_strides"], eqn["padding"], eqn["lhs_dilation"]
    window_axes = [
        WindowAxis(*axis_fields) for axis_fields in zip(kernel.shape[:-2], *fields, strict=True)
    ]

    group_count = eqn["feature_group_count"]
    if (batch_group_count := eqn["batch_group_count"]) != 1:
        # Each batch group has its own filters, so treat it as a feature group.
        parts = x.reshape((batch_group_count, x.shape[0] // batch_group_count, *x.shape[1:]))
        parts = layout.move_axis(parts, 0, x.rank - 1)
        x = parts.reshape((*parts.shape[:-2], batch_group_count * x.shape[-1]))
        group_count = batch_group_count
    if not is_static(group_count):
        raise LoweringError(
            f"it needs a fixed number of groups, not {group_count}; make that dimension static"
        )
    result = _convolve(x, kernel, window_axes, group_count)
    current_axes = [result_axes[0], *result_axes[2:], result_axes[1]]
    # Reshape, because JAX may express a symbolic size in a different form.
    return layout.transpose(result, [current_axes.index(a) for a in range(x.rank)]).reshape(
        eqn.shape
    )


def _convolve(
    x: Value, kernel: Value, window_axes: Sequence[WindowAxis], group_count: int
) -> Value:
    if len(window_axes) > 2:
        return _convolve_by_planes(x, kernel, window_axes, group_count)
    if len(window_axes) < 2:
        x = x.reshape((x.shape[0], 1, *x.shape[1:]))
        kernel = kernel.reshape((1, *kernel.shape))
        result = _convolve(x, kernel, [WindowAxis(), *window_axes], group_count)
        return result.reshape((result.shape[0], *result.shape[2:]))
    height, width, input_channels, output_channels = kernel.shape
    if group_count == 1:
        is_transposed = any(window_axis.base_dilation > 1 for window_axis in window_axes) and all(
            window_axis.dilation == 1 for window_axis in window_axes
        )
        return (
            _convolve_transposed(x, kernel, window_axes)
            if is_transposed
            else _convolve_2d(x, kernel, window_axes)
        )
    outputs_per_group = output_channels // group_count
    if input_channels == 1:
        return _convolve_2d(
            x,
            kernel.reshape((height, width, group_count, outputs_per_group)),
            window_axes,
            depthwise=True,
        )
    pairs = [
        (
            layout.slice_axis(x, 3, group * input_channels, input_channels),
            layout.slice_axis(kernel, 3, group * outputs_per_group, outputs_per_group),
        )
        for group in range(group_count)
    ]
    return layout.concatenate([_convolve(*pair, window_axes, 1) for pair in pairs], 3)


def _convolve_2d(
    x: Value, kernel: Value, window_axes: Sequence[WindowAxis], *, depthwise: bool = False
) -> Value:
    window_axes = [
        replace(window_axis, dilation=1) if window_axis.window_size == 1 else window_axis
        for window_axis in window_axes
    ]
    if any(window_axis.stride > 1 for window_axis in window_axes) and any(
        window_axis.dilation > 1 for window_axis in window_axes
    ):
        # tfjs supports strides or dilations, but not both.
        dense = _convolve_2d(
            x,
            kernel,
            [replace(window_axis, stride=1) for window_axis in window_axes],
            depthwise=depthwise,
        )
        return _apply_strides(dense, window_axes)

    sizes = [
        window_axis.get_output_size(size)
        for window_axis, size in zip(window_axes, x.shape[1:3], strict=True)
    ]
    for axis, window_axis in enumerate(window_axes, 1):
        x = layout.dilate_axis(x, axis, window_axis.base_dilation - 1)
    padding = [(0, 0), *(window_axis.padding for window_axis in window_axes), (0, 0)]
    is_same = any(axis_padding != (0, 0) for axis_padding in padding) and all(
        window_axis.matches_same_padding(size)
        for window_axis, size in zip(window_axes, x.shape[1:3], strict=True)
    )
    tensor = emit(
        "DepthwiseConv2dNative" if depthwise else "Conv2D",
        input=(x if is_same else layout.pad(x, padding)).to_tensor(),
        filter=kernel.to_tensor(),
        strides=[1, *(window_axis.stride for window_axis in window_axes), 1],
        dilations=[1, *(window_axis.dilation for window_axis in window_axes), 1],
        padding="SAME" if is_same else "VALID",
    )
    channels = kernel.shape[3] * (kernel.shape[2] if depthwise else 1)
    return wrap_tensor(tensor, (x.shape[0], *sizes, channels))


def _convolve_transposed(x: Value, kernel: Value, window_axes: Sequence[WindowAxis]) -> Value:
    """Lower a convolution of a dilated operand as a transposed convolution.

    Conv2DBackpropInput skips the zeros between elements, and pads by the window size minus one.
    """
    sizes = [
        (size - 1) * window_axis.base_dilation + window_axis.window_size
        for window_axis, size in zip(window_axes, x.shape[1:3], strict=True)
    ]
    shape = (x.shape[0], *sizes, kernel.shape[3])
    flipped = layout.transpose(layout.reverse(layout.reverse(kernel, 0), 1), (0, 1, 3, 2))
    tensor = emit(
        "Conv2DBackpropInput",
        input_sizes=emit_shape(shape),
        filter=flipped.to_tensor(),
        out_backprop=x.to_tensor(),
        strides=[1, *(window_axis.base_dilation for window_axis in window_axes), 1],
        padding="VALID",
    )
    padding = [
        [count - (window_axis.window_size - 1) for count in window_axis.padding]
        for window_axis in window_axes
    ]
    return _apply_strides(
        layout.pad(wrap_tensor(tensor, shape), [(0, 0), *padding, (0, 0)]), window_axes
    )


def _apply_strides(x: Value, window_axes: Sequence[WindowAxis]) -> Value:
    for axis, window_axis in enumerate(window_axes, 1):
        x = layout.slice_axis(
            x, axis, 0, (x.shape[axis] - 1) // window_axis.stride + 1, window_axis.stride
        )
    return x


def _convolve_by_planes(
    x: Value, kernel: Value, window_axes: Sequence[WindowAxis], group_count: int
) -> Value:
    """Convolve over more than two spatial axes as a sum of lower-rank convolutions.

    The sum runs over the first spatial axis of `kernel`. That axis of `x` is merged into the batch.
    """
    first_axis = window_axes[0]
    if not is_static(first_axis.window_size):
        raise LoweringError(
            f"past two axes it needs a fixed window, not {first_axis.window_size}; make that "
            "dimension static"
        )
    output_size = first_axis.get_output_size(x.shape[1])
    x = layout.dilate_axis(x, 1, first_axis.base_dilation - 1)
    x = layout.pad(x, [(0, 0), first_axis.padding, *[(0, 0)] * (x.rank - 2)])

    def convolve_plane(kernel_index: int) -> Value:
        images = layout.slice_axis(
            x, 1, kernel_index * first_axis.dilation, output_size, first_axis.stride
        )
        filters = layout.slice_axis(kernel, 0, kernel_index, 1).reshape(kernel.shape[1:])
        images = images.reshape((x.shape[0] * output_size, *x.shape[2:]))
        return _convolve(images, filters, window_axes[1:], group_count)

    total = functools.reduce(pw.add, map(convolve_plane, range(first_axis.window_size)))
    return total.reshape((x.shape[0], output_size, *total.shape[1:]))


RULES: dict[str, Rule] = {"conv_general_dilated": _lower_conv_general_dilated}

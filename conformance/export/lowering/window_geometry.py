"""The geometry of a window that slides along an axis, as in a convolution or a pooling."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from conformance.export.lowering.dimensions import Dim, is_static
from conformance.reference.jax_releases import max_dim


@dataclass(frozen=True)
class WindowAxis:
    """The size, dilation, stride and padding of a window along one axis."""

    # The window's number of elements, and the step from one of them to the next.
    window_size: Dim = 1
    dilation: int = 1
    stride: int = 1
    padding: tuple[Dim, Dim] = (0, 0)
    # The dilation of the operand, applied before padding.
    base_dilation: int = 1

    @property
    def span(self) -> Dim:
        return (self.window_size - 1) * self.dilation + 1

    def get_output_size(self, size: Dim) -> Dim:
        padded_size = max_dim((size - 1) * self.base_dilation + 1, 0) + sum(self.padding)
        return max_dim((padded_size - self.span) // self.stride + 1, 0)

    def matches_same_padding(self, size: Dim) -> bool:
        """Return whether TensorFlow's SAME padding equals `padding` and is safe to use.

        wasm returns zeros if the last window ends before the end of the operand.
        """
        if self.stride == 1:
            total_padding = self.span - 1
        elif is_static(size):
            total_padding = (size - 1) // self.stride * self.stride + self.span - size
        else:
            return False
        return (
            is_static(total_padding)
            and total_padding >= 0
            and self.padding == (total_padding // 2, total_padding - total_padding // 2)
        )


def get_window_axes(params: Mapping[str, Any]) -> Sequence[WindowAxis]:
    """Return a `WindowAxis` for each axis of a reduce_window or one of its derivatives."""
    # select_and_scatter_add has no dilation parameters in any JAX release.
    ones = [1] * len(params["window_dimensions"])
    fields = (
        params["window_dimensions"],
        params.get("window_dilation", ones),
        params["window_strides"],
        map(tuple, params["padding"]),
        params.get("base_dilation", ones),
    )
    return [WindowAxis(*axis_fields) for axis_fields in zip(*fields, strict=True)]

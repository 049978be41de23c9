"""MatMulNBits weight layout: per column, blocks of rows, least significant bits first."""

from dataclasses import dataclass

import numpy as np

from conformance.artifacts import Array


@dataclass(frozen=True)
class PackedMatrix:
    """The dimensions of a packed matrix."""

    rows: int
    columns: int
    bits: int
    block_size: int

    @property
    def _block_count(self) -> int:
        return -(-self.rows // self.block_size)

    @property
    def _shifts(self) -> Array:
        return np.arange(0, 8, self.bits, dtype=np.uint8)

    def matches_size(self, byte_count: int) -> bool:
        """Return whether a weight of `byte_count` bytes has this layout."""
        return self.bits in (2, 4, 8) and 8 * byte_count == (
            self.columns * self._block_count * self.block_size * self.bits
        )

    def unpack(self, packed: Array) -> Array:
        """Return the entries of `packed` as an array of shape [rows, columns]."""
        return self._split_bytes(packed)[:, : self.rows].T

    def repack(self, packed: Array, entries: Array) -> Array:
        """Return `packed` with new `entries`. The padding in the last block is unchanged."""
        padded = self._split_bytes(packed)
        padded[:, : self.rows] = entries.T
        parts = padded.reshape(-1, len(self._shifts)) << self._shifts
        return np.asarray(parts.sum(-1, dtype=np.uint8)).reshape(packed.shape)

    def dequantize(
        self, packed: Array, scales: Array, zero_points: Array | None
    ) -> tuple[Array, Array]:
        """Return the float values, and the quantization step size at each element."""
        if zero_points is None:
            zero_points = np.full(scales.shape, 2 ** (self.bits - 1), np.float32)
        elif zero_points.dtype == np.uint8:
            zero_points = self._split_bytes(zero_points)[:, : self._block_count]
        step_size, zero_point = (
            array.reshape(self.columns, -1)
            .astype(np.float32)
            .repeat(self.block_size, 1)[:, : self.rows]
            .T
            for array in (scales, zero_points)
        )
        return (self.unpack(packed) - zero_point) * step_size, abs(step_size)

    def _split_bytes(self, packed: Array) -> Array:
        parts = packed.reshape(-1, 1) >> self._shifts & np.uint8(2**self.bits - 1)
        return np.asarray(parts).reshape(self.columns, -1)

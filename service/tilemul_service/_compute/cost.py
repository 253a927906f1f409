"""Rough times, for choosing a placement and a tile size. Being off by a factor of two does no harm."""

from dataclasses import dataclass

from tilemul_workers._kernel_table import Kernel

_READ_BYTES_PER_SECOND = 20e9  # one core
_RESULTS_PER_SECOND, _SLOW_RESULTS_PER_SECOND = 2e9, 5e6
PACK_BYTES_PER_SECOND = 1.5e9  # packing, and the copy into the object store
NETWORK_BYTES_PER_SECOND = 0.5e9


@dataclass(frozen=True)
class Cost:
    kernel: Kernel
    terms: float  # products in each element of the result
    line_bytes: float  # read for each column
    slow_results: bool

    def core_seconds(self, rows: int, columns: int) -> float:
        arithmetic = 2 * rows * max(columns, 16) * self.terms / self.kernel.operations_per_second
        reading = columns * self.line_bytes / _READ_BYTES_PER_SECOND
        results_per_second = _SLOW_RESULTS_PER_SECOND if self.slow_results else _RESULTS_PER_SECOND
        return max(arithmetic, reading) + rows * columns / results_per_second

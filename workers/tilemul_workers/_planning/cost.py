"""Rough times, for choosing a placement and a tile size. Being off by a factor of two does no harm."""

import math
from dataclasses import dataclass

from tilemul_workers._engine.kernel_table import Kernel

_READ_BYTES_PER_SECOND = 20e9  # one core
_RESULTS_PER_SECOND, _SLOW_RESULTS_PER_SECOND = 2e9, 5e6
_HEAP_LEVEL_SECONDS = 40e-9  # with the final sort, measured on a Zen 3 for k = 20,000
PACK_BYTES_PER_SECOND = 1.5e9  # packing, and the copy into the object store
NETWORK_BYTES_PER_SECOND = 0.5e9


@dataclass(frozen=True)
class Cost:
    kernel: Kernel
    terms: float  # products in each element of the result
    line_bytes: float  # read for each column
    slow_results: bool
    top_k: int = 0
    top_k_along_rows: bool = False

    def core_seconds(self, rows: int, columns: int) -> float:
        arithmetic = 2 * rows * max(columns, 16) * self.terms / self.kernel.operations_per_second
        reading = columns * self.line_bytes / _READ_BYTES_PER_SECOND
        results_per_second = _SLOW_RESULTS_PER_SECOND if self.slow_results else _RESULTS_PER_SECOND
        results = rows * columns / results_per_second
        return max(arithmetic, reading) + results + self._choosing_seconds(rows, columns)

    def _choosing_seconds(self, rows: int, columns: int) -> float:
        """Of n values in random order, about k (1 + ln(n / k)) enter a heap of the k best."""
        lines, length = (columns, rows) if self.top_k_along_rows else (rows, columns)
        k = min(self.top_k, length)
        return k and lines * k * (1 + math.log(length / k)) * math.log2(k + 1) * _HEAP_LEVEL_SECONDS

"""What planning and `status` know of a GPU."""

from typing import NamedTuple


class Card(NamedTuple):
    """Its rates are peaks, from its clocks and widths."""

    name: str
    capability: int  # such as 90 for compute capability 9.0
    multiprocessors: int
    memory_bytes: int
    read_bytes_per_second: float
    float32_per_second: float  # operations
    float64_per_second: float

"""What the planner knows of a place where tiles can run."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tilemul_workers._engine.card import Card
from tilemul_workers._engine.engine import Engine

if TYPE_CHECKING:
    from tilemul_workers._cuda.engine import GpuEngine


@dataclass(frozen=True)
class Node:
    """One machine's workers, or one GPU, and its budgets of memory."""

    id: str
    is_local: bool  # the scheduler's process runs on it, and so can read its shards
    cache_bytes: int
    flight_bytes: int  # room for work in flight, beside the cache
    workers: int
    threads: int  # in each worker
    features: frozenset[str]  # what its kernels may use
    card: Card | None = None  # if it is a GPU
    engine: "Engine | GpuEngine | None" = None  # if it lies in the scheduler's process

    @property
    def cores(self) -> int:
        return self.workers * self.threads

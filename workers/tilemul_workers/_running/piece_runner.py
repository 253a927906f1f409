"""Runs the pieces of streamed products in a worker's own process."""

from tilemul_workers._cache.directory import ShardCache
from tilemul_workers._running.executor import Executor
from tilemul_workers._running.local_backend import LocalBackend
from tilemul_workers._running.pieces import Piece, StepDone, run_piece


class PieceRunner:
    """A library of its own, with no cache. Each piece says how much memory it may take."""

    def __init__(self, threads: int) -> None:
        self._executor = Executor(LocalBackend(threads, 0, 0), ShardCache(), threads)

    def run(self, piece: Piece) -> list[StepDone]:
        return list(run_piece(piece, self._executor.execute))

"""Runs tiles on this machine: picks its best kernel for each, and binds it on that kernel's device."""

from collections.abc import Callable, Sequence

from tilemul._contract.dtypes import Array
from tilemul_workers._engine.bands_job import BandsJob
from tilemul_workers._engine.binding import Pool
from tilemul_workers._engine.dispatch import kernel_for
from tilemul_workers._engine.kernel_table import Kernel
from tilemul_workers._engine.native import FEATURES, families
from tilemul_workers._engine.native_jobs import DenseJob, SparseJob
from tilemul_workers._engine.postings_jobs import AccumulatingJob, PostingsJob
from tilemul_workers._engine.postings_reference import PostingsReferenceJob
from tilemul_workers._engine.reference import ReferenceJob
from tilemul_workers._engine.rows import RowFunctions
from tilemul_workers._engine.scan_job import ScanJob
from tilemul_workers._engine.tile import BoundTile, Tile
from tilemul_workers._machine.cached import cached_property
from tilemul_workers._ops.outputs import Arrays

# By device and kind of scheme.
_JOBS: dict[tuple[str, str], Callable[[Kernel, Tile, Sequence[Array], Pool], BoundTile]] = {
    ("cpu", "dense"): DenseJob,
    ("cpu", "groups"): DenseJob,
    ("cpu", "scan"): ScanJob,
    ("cpu", "bands"): BandsJob,
    ("cpu", "sparse"): SparseJob,
    ("cpu", "postings"): AccumulatingJob,
    ("cpu", "pruned"): PostingsJob,
    ("numpy", "postings"): PostingsReferenceJob,
    ("numpy", "dense"): ReferenceJob,
    ("numpy", "groups"): ReferenceJob,
    ("numpy", "sparse"): ReferenceJob,
}


class Engine:
    """One set of native threads, at which tiles take turns with the GIL released."""

    def __init__(self, threads: int, features: frozenset[str] = FEATURES) -> None:
        self.threads = threads
        self._features, self.pool = features, Pool(threads)

    @cached_property
    def rows(self) -> RowFunctions:
        """The row functions of its best family. They need the compiled kernels."""
        return RowFunctions(self.pool, families(self._features)[0])

    def run(self, tile: Tile, buffers: Sequence[Array], out: Array | None = None) -> Arrays:
        """Computes a tile that is not empty. `out`, contiguous along its rows, saves a copy of the result."""
        return self.bind(tile, buffers[1:]).run(tile, buffers, out)

    def bind(self, tile: Tile, shards: Sequence[Array]) -> BoundTile:
        kernel = kernel_for(tile.scheme, tile.family, self._features)
        if kernel is None:
            raise RuntimeError(f"this machine has no {tile.family or 'usable'} kernel for {tile.scheme}")
        return _JOBS[kernel.target.device.name, kernel.scheme.kind](kernel, tile, shards, self.pool)

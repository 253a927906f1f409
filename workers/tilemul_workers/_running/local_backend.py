"""The library's own backend: a node in plain memory, and one for each GPU. It has no processes."""

import functools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, NoReturn

from tilemul._contract.dtypes import Array
from tilemul._contract.errors import UnavailableError
from tilemul_workers._engine.engine import Engine
from tilemul_workers._engine.kernel_table import GPU_FEATURES
from tilemul_workers._engine.native import FEATURES
from tilemul_workers._engine.tile import Tile, TileTooFull
from tilemul_workers._machine.threads import start_thread
from tilemul_workers._planning.node import Node
from tilemul_workers._running.backend import Shard, TileDone, view_of

if TYPE_CHECKING:
    from tilemul_workers._cuda.engine import GpuEngine


def run_here(
    engine: "Engine | GpuEngine",
    tile: Tile,
    buffers: Sequence[Shard | Array],
    target: Array | None,
    worker: str,
    outcome: Future[TileDone],
) -> None:
    """Runs a tile on the calling thread, unless its outcome was cancelled."""
    if outcome.set_running_or_notify_cancel():
        start = time.time()
        try:
            arrays = engine.run(tile, list(map(view_of, buffers)), target)
        except TileTooFull as full:  # its traceback would tie the caller's frames and result into a cycle
            outcome.set_exception(TileTooFull(full.entries))
        except Exception as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(TileDone(arrays, worker, start, time.time()))


class LocalBackend:
    """The CPU's tiles run on the thread that submits them, so a product can stop after any tile."""

    copies_shards = False

    def __init__(
        self, threads: int, cache_bytes: int, flight_bytes: int, gpus: Sequence["GpuEngine"] = ()
    ) -> None:
        self._gpus = {f"gpu-{index}": gpu for index, gpu in enumerate(gpus)}
        self.engine, self._is_closed = Engine(threads), False
        self._nodes = (
            Node("local", True, cache_bytes, flight_bytes, 1, threads, FEATURES, None, self.engine),
            *(
                Node(id, True, gpu.cache_bytes, gpu.flight_bytes, 1, 1, GPU_FEATURES, gpu.card, gpu)
                for id, gpu in self._gpus.items()
            ),
        )

    def nodes(self) -> Sequence[Node]:
        return self._nodes

    def hold(self, array: Array, node_id: str, check: Callable[[], None]) -> Shard:
        gpu = self._gpus.get(node_id)
        return Shard(node_id, array.nbytes, gpu.hold(array) if gpu else array)

    def submit(
        self, tile: Tile, buffers: Sequence[Shard | Array], node_id: str, owner: object, target: Array | None
    ) -> Future[TileDone]:
        if self._is_closed:
            raise UnavailableError("the library was closed")
        outcome: Future[TileDone] = Future()
        if gpu := self._gpus.get(node_id):  # the next tile is packed meanwhile, and other GPUs are fed
            start_thread(
                "tilemul-gpu", functools.partial(run_here, gpu, tile, buffers, target, node_id, outcome)
            )
        else:
            run_here(self.engine, tile, buffers, target, "worker", outcome)
        return outcome

    def submit_piece(self, *_: object) -> NoReturn:
        raise AssertionError("the scheduler runs this backend's pieces itself")

    def close(self) -> None:
        self._is_closed = True
        for gpu in self._gpus.values():
            gpu.close()

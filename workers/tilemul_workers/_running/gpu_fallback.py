"""A GPU never fails what the CPU could run: if its memory is full it is emptied, and then the CPU serves."""

import logging
import time
from collections.abc import Callable

from tilemul._contract.errors import ServerError, UnavailableError
from tilemul_workers._cache.directory import ShardCache
from tilemul_workers._engine.device_errors import DeviceError, DeviceFull
from tilemul_workers._ops.outputs import Result
from tilemul_workers._planning.plan import ExecutionPlan
from tilemul_workers._running.backend import Shard
from tilemul_workers._running.counters import Counters
from tilemul_workers._running.run import Run

_log = logging.getLogger("tilemul")

_REST_SECONDS = 30  # without it, each product would fill the GPU again before it failed
_LOST_WORKER = (ServerError, UnavailableError)  # how the feeder gives up


class GpuFallback:
    """The budget alone keeps the GPU's memory from running out, unless another program takes some."""

    def __init__(self, cache: ShardCache[Shard], counters: Counters) -> None:
        self._cache, self._counters = cache, counters
        self._resting = 0.0, ""

    def failure(self) -> str | None:
        """Why GPUs get no work for now."""
        until, reason = self._resting
        return reason if time.monotonic() < until else None

    def attempt(self, run: Run, plan: ExecutionPlan, compute: Callable[[], Result]) -> Result | None:
        """Runs a plan on its GPUs. None: plan it again, which will now leave them out."""
        node_ids = {node.id for node in plan.nodes}
        for may_evict in (True, False):
            try:
                result = compute()
            except (DeviceError, ServerError) as error:
                run.check()
                if not isinstance(error, DeviceError) and type(error) not in _LOST_WORKER:
                    raise
                is_full, reason = isinstance(error, DeviceFull), str(error)
            else:
                self._counters["gpu_products"] += 1
                return result
            if not (is_full and may_evict):
                break
            self._cache.drop(lambda key: key.node_id in node_ids and key not in plan.claims)
        self._resting = time.monotonic() + _REST_SECONDS, f"a GPU has just failed: {reason}"
        self._cache.drop(lambda key: key.node_id in node_ids)
        self._counters["gpu_fallbacks"] += 1
        _log.warning("a GPU failed, so the CPU serves for the next %d s: %s", _REST_SECONDS, reason)
        return None

"""The parts of a running server, put together. Routes reach everything through a `Service`."""

import asyncio
import functools
import logging
import sqlite3
import time

from tilemul._contract.errors import Error
from tilemul_service._jobs.jobs import Jobs
from tilemul_service._jobs.ledger import Ledger
from tilemul_service._jobs.task import JobContext
from tilemul_service._logs import log
from tilemul_service._metrics import Metrics
from tilemul_service._ray.cluster import Cluster
from tilemul_service._requests.memory_budget import MemoryBudget
from tilemul_service._requests.products import Products
from tilemul_service._settings import Settings
from tilemul_workers import COUNTS, MEANINGS, DiskScratch, Folder, Library, Storage

# Only for guessing whether a product is long enough to be a job: a float32 rate that any recent core reaches.
_OPERATIONS_A_THREAD_SECOND = 50e9
_SWEEP_SECONDS = 0.2, 60  # the least and the most
_COLLECTION_SUMS = {
    "rows": "Live rows in all collections.",
    "bytes": "The size of all collections on the disk.",
    "segments": "Segments in all collections.",
}


class Service:
    """One server's store, scheduler, products, jobs and collections."""

    def __init__(self, settings: Settings, folder: Folder, cluster: Cluster, library: Library) -> None:
        self.settings, self.disk, self.cluster = settings, folder.disk, cluster
        self.scheduler, self.matrices, self.collections = (
            library.scheduler,
            library.matrices,
            library.collections,
        )
        self.backup = library.backup
        self.draining = False
        self.requests_in_progress = 0
        self.event_streams = 0  # the requests among them that only watch
        self.metrics = Metrics()
        self.memory = MemoryBudget()
        self.scratch = DiskScratch(folder.disk)
        self.storage = Storage(settings.storage_roots, settings.max_body_bytes)
        self.products = Products(
            settings, self.scheduler, self.matrices, self.disk, self.memory, self.metrics, self.storage
        )
        self._ledger = Ledger(folder)
        self.jobs = Jobs(JobContext(self.products, self._ledger, self._is_going_down), settings.max_jobs)
        self._add_readings()

    def trouble(self) -> str | None:
        """Why a product sent now would not run."""
        return "the server is stopping" if self.draining else self.cluster.trouble()

    def expected_seconds(self, operations: int) -> float:
        threads = sum(node.cores for node in self.cluster.nodes())
        return operations / (_OPERATIONS_A_THREAD_SECOND * max(threads, 1))

    def is_idle(self) -> bool:
        return self.requests_in_progress == self.event_streams and not self.jobs.running

    def drain(self) -> None:
        """Refuses new work from now on."""
        self.draining = True
        self.jobs.pause()

    async def sweep_forever(self) -> None:
        """Removes results, jobs and nameless content whose time has come."""
        settings, (least, most) = self.settings, _SWEEP_SECONDS
        lifetimes = settings.result_ttl_seconds, settings.job_ttl_seconds, settings.grace_seconds
        while True:
            await asyncio.sleep(min(max(min(lifetimes) / 4, least), most))
            try:
                await asyncio.to_thread(self._ledger.expire, time.time() - settings.job_ttl_seconds)
                await asyncio.to_thread(self.matrices.expire, time.time() - settings.grace_seconds)
            except (Error, OSError, sqlite3.Error) as error:
                log(logging.WARNING, "could not remove expired data", error=str(error))

    def _is_going_down(self) -> bool:
        return self.products.stopped or self.cluster.failed.is_set()

    def _sum_over_collections(self, field: str) -> int:
        return sum(getattr(collection.describe(), field) for collection in self.collections.all())

    def _add_readings(self) -> None:
        add, cache = self.metrics.add_reading, self.scheduler.cache_info
        add("requests_in_progress", "Requests being answered.", lambda: self.requests_in_progress)
        add("products_in_progress", "Products handed to the scheduler.", lambda: len(self.products.started))
        add("jobs_queued", "Jobs that wait for their turn.", lambda: self.jobs.waiting)
        add("jobs_running", "Jobs that have their turn.", lambda: self.jobs.running)
        add("cache_hits_total", "Shards found in the cache.", lambda: cache().hits)
        add("cache_misses_total", "Shards that had to be packed.", lambda: cache().misses)
        add("cache_evictions_total", "Shards dropped for room.", lambda: cache().evictions)
        add("cache_bytes", "The size of the cached shards.", lambda: cache().bytes)
        add("cache_budget_bytes", "The cache's budget.", lambda: cache().budget_bytes)
        for name, meaning in MEANINGS.items():
            add(f"{name}_total", meaning, functools.partial(self.scheduler.counters.__getitem__, name))
        add("workers", "Live workers.", lambda: len(self.cluster.info().workers))
        add("matrices", "Stored matrices.", lambda: len(self.matrices))
        add("collections", "Collections.", lambda: len(self.collections))
        for name, meaning in _COLLECTION_SUMS.items():
            add(f"collection_{name}", meaning, functools.partial(self._sum_over_collections, name))
        for name, meaning in COUNTS.items():
            read = functools.partial(self.collections.context.counts.__getitem__, name)
            add(f"collection_{name}_total", meaning, read)
        add("disk_bytes", "What counts against the disk quota.", lambda: self.disk.used_bytes)

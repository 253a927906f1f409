"""What the page shows, in one piece, so that watching a server costs it one request a second."""

import asyncio

from pydantic import BaseModel

from tilemul._contract.records import Job, Matrix
from tilemul._contract.reports import CacheInfo, WorkerInfo
from tilemul._contract.version import VERSION
from tilemul_service._process.service import Service


class Overview(BaseModel):
    version: str
    trouble: str | None
    workers: list[WorkerInfo]
    cache: CacheInfo
    matrices: list[Matrix]
    more_matrices: bool
    jobs: list[Job]
    more_jobs: bool
    running_jobs: int
    queued_jobs: int


async def overview_of(service: Service, most_matrices: int, most_jobs: int) -> Overview:
    matrices, next_matrix = await asyncio.to_thread(service.matrices.page, most_matrices, None)
    jobs, next_job = await service.jobs.page(most_jobs, 2**63 - 1)
    return Overview(
        version=VERSION,
        trouble=service.trouble(),
        workers=service.cluster.info().workers,
        cache=await asyncio.to_thread(service.scheduler.cache_info),
        matrices=matrices,
        more_matrices=next_matrix is not None,
        jobs=jobs,
        more_jobs=next_job is not None,
        running_jobs=service.jobs.running,
        queued_jobs=service.jobs.waiting,
    )

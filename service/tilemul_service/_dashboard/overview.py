"""Gathers what the dashboard shows into one reply, so that watching a server costs one request a second."""

import asyncio
from collections import Counter

from tilemul._contract.version import VERSION
from tilemul_service._service import Service

_NEWEST = 2**63 - 1


async def overview_of(
    service: Service, most_matrices: int, most_collections: int, most_jobs: int, search: str, tried: str
) -> dict[str, object]:
    """Lists the first matrices that match `search`, the first collections, and the new or running jobs.

    `tried` names the collection on which the page shows a filter's or a search's result.
    """
    named = {each.name: each for each in service.collections.all()}
    # This changes whenever that result may have.
    tried_state = (
        (service.collections.context.counts["writes"], await asyncio.to_thread(named[tried].describe))
        if tried in named
        else None
    )
    matrices, next_matrix = await asyncio.to_thread(service.matrices.page, most_matrices, None, search)
    matrix_count, matrix_bytes = await asyncio.to_thread(service.matrices.totals)
    collections, next_collection = await asyncio.to_thread(service.collections.page, most_collections, None)
    # The rows and the counts come from one look at each job, so that they agree.
    unfinished = {job.id: job for job in service.jobs.unfinished()}
    newest, next_job = await service.jobs.page(most_jobs, _NEWEST)
    known = {job.id: job for job in newest} | unfinished
    listed = [job.id for job in newest] + [id for id in reversed(unfinished) if known[id].state == "running"]
    states = Counter(job.state for job in known.values())
    cluster = service.cluster.info()
    return {
        "version": VERSION,
        "trouble": service.trouble(),
        "workers": cluster.workers,
        "unused_gpus": cluster.unused_gpus,
        "cache": await asyncio.to_thread(service.scheduler.cache_info),
        "matrices": matrices,
        "more_matrices": next_matrix is not None,
        "matrix_count": matrix_count,
        "matrix_bytes": matrix_bytes,
        "collections": collections,
        "more_collections": next_collection is not None,
        "collection_names": sorted(named),
        "text_collections": [name for name, each in named.items() if each.settings.text_field],
        "tried_state": tried_state,
        "jobs": [known[id] for id in dict.fromkeys(listed)],
        "more_jobs": next_job is not None,
        "running_jobs": states["running"],
        "queued_jobs": states["queued"],
    }

"""Packs and indexes a collection's rows ahead of its searches."""

import logging

from tilemul._contract.collections import CollectionSettings
from tilemul._contract.errors import Error
from tilemul_workers._collections import keywords, products
from tilemul_workers._collections.context import Context
from tilemul_workers._collections.origin import Origin
from tilemul_workers._collections.snapshot import Snapshot
from tilemul_workers._log import log

_PACKED_BYTES_A_BYTE = 1.5  # at most, with the 8-bit copy


def pack(context: Context, origin: Origin, snapshot: Snapshot, *, may_evict: bool = True) -> None:
    """Puts the vectors' shards in the cache, if they fit, by searching for the first row."""
    if not snapshot.parts or not (query := snapshot.parts[0].segment.vectors[:1].copy()).size:
        return
    cache = context.scheduler.cache_info()
    if snapshot.matrix.nbytes * _PACKED_BYTES_A_BYTE <= cache.budget_bytes - (
        0 if may_evict else cache.bytes
    ):
        try:
            options = {"metric": origin.metric, "top_k": 10}
            products.best(context, snapshot, query, options, None, context.check_running)
        except Error as error:  # the first search will do it instead
            log(logging.DEBUG, "could not pack a collection", collection=origin.name, error=str(error))


def build_indexes(context: Context, settings: CollectionSettings, snapshot: Snapshot) -> None:
    """Builds each segment's columns, and its word lists if there is a text field."""
    for part in snapshot.parts:
        context.check_running()
        part.segment.columns()
        if settings.text_field is not None:
            keywords.shards_of(part, settings)

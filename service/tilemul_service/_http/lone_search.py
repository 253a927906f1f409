"""A search of a collection that has the server to itself is replayed on the event loop.

It then needs no hop to a thread and back. If it comes again with only new queries, its connection answers it
(`express.py`), and neither its options nor its filter are read again.
"""

from typing import NamedTuple

import numpy as np

from tilemul._contract.wire.collection_replies import encode_hits
from tilemul._contract.wire.collection_requests import Search
from tilemul._contract.wire.places import arrays_at, find_places, short_header
from tilemul._contract.wire.raw import Body, Buffer
from tilemul_service._http.exchange import Answer, Offer
from tilemul_service._http.waiting import ON_LOOP_SECONDS
from tilemul_service._process.service import Service
from tilemul_workers._collections import searches
from tilemul_workers._collections.collection import Collection
from tilemul_workers._collections.products import Found, Query

SEARCH_ROUTE = "/v1/collections/{name}/search"
ON_LOOP_HITS = 1024


def hits_body(query: Query, found: Found, *, binary: bool) -> Body:
    counts = None if query.search.single else found.counts
    return encode_hits(found.id_texts, found.scores, found.metadata, counts, binary=binary)


class LoneSearch(NamedTuple):
    """Where a small search goes, and whether its reply is safetensors."""

    service: Service
    collection: Collection
    binary: bool

    def reply(self, query: Query) -> Body | None:
        """None if it must take its turn in a thread."""
        if not self.service.has_one_request() or len(query.search.queries) * query.search.k > ON_LOOP_HITS:
            return None
        found = searches.at_once(self.collection, query, ON_LOOP_SECONDS)
        return found and hits_body(query, found, binary=self.binary)

    def offer(self, query: Query, body: Buffer) -> Offer | None:
        """None unless the queries lie in the body as they are, after a header that holds all the rest."""
        header = short_header(body)
        if not header or not (places := find_places({"queries": query.search.queries}, body, header)):
            return None

        others = {name: value for name, value in vars(query.search).items() if name != "queries"}

        def answer(body: bytes) -> Answer | None:
            search = Search(**others, queries=arrays_at(places, body)["queries"])
            if not np.isfinite(search.queries).all() or not (reply := self.reply(Query(search, query.where))):
                return None
            return Answer(b"content-type: %b\r\n" % reply.media_type.encode(), bytes(reply), {})

        return Offer(SEARCH_ROUTE, len(body), len(header), answer)

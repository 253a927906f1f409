"""A collection stays equal to a plain dictionary and `topk`, bit for bit, whatever is done to it."""

import contextlib
import itertools

import numpy as np
import pytest

import tilemul
from tests.library.collections import stores
from tilemul._contract.dtypes import DTYPES
from tilemul_workers._collections import merge_policy, reading, sealing
from tilemul_workers._collections.filters import parse_filter
from tilemul_workers._collections.labels import parsed

FILTERS = [
    (None, lambda row: True),
    ({"group": 3}, lambda row: row["group"] == 3),
    ({"rare": {"$exists": True}}, lambda row: "rare" in row),
    ({"group": {"$lt": 4}, "$not": {"text": "a\n"}}, lambda row: row["group"] < 4 and row["text"] != "a\n"),
    ({"group": "none"}, lambda row: False),
]
# Python gives -1 and -2 one hash, and likewise 0, "" and 2**61 - 1.
IDS = [-1, -2, 0, "", 2**61 - 1, "1", 'line\n"é', *range(1, 1200), *(f"r{n}" for n in range(400))]


class Walk:
    """Random steps, each taken by the collection and by the model."""

    def __init__(self, root, stack, topk, seed, **settings):
        self.root, self.stack, self.topk, self.settings = root, stack, topk, settings
        self.dice, self.model = np.random.default_rng(seed), stores.Model()
        self.restart()

    def pick(self, choices):
        return choices[self.dice.integers(len(choices))]

    def ids(self, count):
        pool = self.pick([IDS, IDS[: max(12, count)]])
        return [pool[at] for at in self.dice.choice(len(pool), count, replace=False)]

    def vectors(self, count):
        values = self.dice.standard_normal((count, 32)) * 20 + 9
        values[self.dice.random(count) < 0.1] = self.pick([0, 7])  # ties go to the row written first
        return values.clip(-128, 127).astype(DTYPES[self.settings["dtype"]])

    def restart(self):
        self.stack.close()
        self.collection = stores.create(self.stack.enter_context(stores.opened(self.root)), **self.settings)
        assert self.collection.describe().rows == len(self.model)

    def upsert(self, count=None):
        ids = self.ids(count or self.pick([1, 1, 2, 9, 9, 300]))
        metadata = [
            {"group": int(n % 8), "text": "a\n" * int(n % 3)} | ({"rare": [1.5]} if n < 3 else {})
            for n in self.dice.integers(300, size=len(ids))
        ]
        vectors = self.vectors(len(ids))
        stores.upsert(self.collection, ids, vectors, metadata)
        self.model.upsert(ids, vectors, metadata)

    def matching(self, holds):
        return [id for id, (_, metadata) in self.model.items() if holds(metadata)]

    def delete(self):
        ids = self.pick([None, self.ids(5) * 2, self.ids(200)])
        where, holds = self.pick(FILTERS[1:3] if ids is None else FILTERS)
        gone = set(self.matching(holds)).intersection(ids or self.model)
        assert stores.delete(self.collection, ids, where) == self.model.delete(gone)

    def merge(self):
        """Any run of segments, with writes between its start and its end."""
        merged = sealing.merged

        def interrupted(*arguments):
            segment = merged(*arguments)
            self.delete()
            if not merge_policy.is_behind(self.collection.snapshot()):  # or it would wait for this merge
                self.upsert(2)
            return segment

        count = len(self.collection.snapshot().parts)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sealing, "merged", interrupted)
            self.collection.merge(lambda _: range(count // 2, count))

    def tidy(self):
        stores.tidy(self.collection)
        self.collection.prepare(may_evict=True)
        assert self.collection.context.disk.used_bytes == self.collection.describe().bytes

    def search(self):
        """Several searches in one pass, each with its own filter, k and exclusions."""
        metric, asked = self.settings["metric"], []
        threshold = self.pick([None, None, {"dot": 5000, "cosine": 0.4, "euclidean": 130}[metric]])
        for _ in range(self.pick([1, 3])):
            (where, holds), vectors = self.pick(FILTERS), self.vectors(self.pick([1, 2]))
            exclude = self.pick([None, [self.ids(600) for _ in vectors]])
            asked.append((stores.query(vectors, self.pick([1, 2, 2, 40]), where, threshold, exclude), holds))
        founds = self.collection.searches._run([query for query, _ in asked])
        for ((search, _), holds), found in zip(asked, founds, strict=True):
            spans = itertools.pairwise(itertools.accumulate(found.counts, initial=0))
            for row, (vector, (start, stop)) in enumerate(zip(search.queries, spans, strict=True)):
                excluded = set(search.exclude[row] if search.exclude else ())
                ids = [id for id in self.matching(holds) if id not in excluded]
                expected = self.model.best(
                    self.topk, vector, ids, search.k, metric=metric, threshold=threshold
                )
                assert (found.ids[start:stop], found.scores[start:stop].tobytes()) == expected
            assert parsed(found.metadata) == [self.model[id][1] for id in found.ids]

    def read(self):
        assert stores.everything(self.collection) == self.model.everything()
        ids = self.ids(10)
        assert reading.read_rows(self.collection, ids).ids == [id for id in ids if id in self.model]
        (where, holds), listed, after = self.pick(FILTERS), [], None
        while (page := reading.read_page(self.collection, parse_filter(where), after, 400)).next:
            listed, after = listed + page.ids, page.next
            self.collection.merge()
        assert listed + page.ids == self.matching(holds)
        assert self.collection.snapshot().count(parse_filter(where)) == len(self.matching(holds))


@pytest.mark.parametrize(
    ("dtype", "metric"),
    [
        *(("float32", metric) for metric in ("cosine", "dot", "euclidean")),
        *(("int8", metric) for metric in ("cosine", "dot", "euclidean")),
        ("float16", "cosine"),
        ("bfloat16", "euclidean"),
        ("float64", "dot"),
    ],
)
def test_a_random_walk(tmp_path, monkeypatch, dtype, metric):
    monkeypatch.setattr(merge_policy, "_TAIL_ROWS", 12)
    monkeypatch.setattr(merge_policy, "MOST_UNSEALED_BYTES", 16 << 10)
    with contextlib.ExitStack() as stack, tilemul.embedded(threads=2) as lib:
        walk = Walk(tmp_path, stack, lib.topk, list(f"{dtype}{metric}".encode()), dtype=dtype, metric=metric)
        walk.search()
        walk.upsert(1500)
        steps = [walk.upsert] * 5 + [walk.search] * 4 + [walk.delete, walk.merge, walk.tidy, walk.restart]
        for step in walk.dice.permutation([*steps, walk.read] * 4):
            step()
        walk.restart()
        walk.read()
        assert stores.delete(walk.collection, IDS) == walk.model.delete(IDS)
        walk.search()
        walk.tidy()
        context = walk.collection.context
        assert (context.disk.used_bytes, context.scheduler.cache_info().bytes) == (0, 0)

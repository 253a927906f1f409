"""A collection stays equal to a plain dictionary, `topk` and BM25, bit for bit, whatever is done to it."""

import contextlib
import itertools

import numpy as np
import pytest

import tilemul
from tests.library.collections import rankings, stores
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

    def words(self, count):
        return " ".join(f"w{n % 500}" for n in self.dice.zipf(1.3, count))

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
        for fields in metadata:
            fields |= {"body": self.words(self.pick([0, 1, 4, 4, 30]))} if self.dice.random() < 0.9 else {}
            fields |= {"doc": int(self.dice.zipf(1.2) % 200)} if self.dice.random() < 0.8 else {}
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

    def update(self):
        ids = self.pick([None, self.ids(1), self.ids(5) * 2, self.ids(5), self.ids(200)])
        where, holds = self.pick(FILTERS[1:4] if ids is None else FILTERS[:1] + FILTERS)
        values, unset = self.pick(
            [
                ({"group": int(self.dice.integers(8))}, ["rare"]),
                ({"rare": "long " * self.pick([1, 50])}, None),
                ({"body": self.words(4), "doc": 3}, None),
                (None, ["body", "doc"]),
            ]
        )
        chosen = set(self.matching(holds)).intersection(ids or self.model)
        count = stores.update(self.collection, ids, values, unset, where)
        assert count == self.model.update(chosen, values, unset)

    def merge(self):
        """Any run of segments, with writes between its start and its end."""
        merged = sealing.merged

        def interrupted(*arguments):
            segment = merged(*arguments)
            self.update()
            self.delete()
            if not merge_policy.is_behind(self.collection.snapshot()):  # or it would wait for this merge
                self.upsert(2)
            return segment

        count = len(self.collection.snapshot().parts)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sealing, "merged", interrupted)
            self.collection.merger.merge(lambda _: range(count // 2, count))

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

    def rankings(self, search, row, ids):
        """One query's whole ranking of these rows by its vector, and that by its text."""
        lists, threshold = [], search.threshold
        if search.queries is not None:
            options = {"metric": self.settings["metric"], "threshold": threshold}
            lists, threshold = [self.model.ranking(self.topk, search.queries[row], ids, **options)], None
        if search.texts is not None:
            texts, allowed = {id: x["body"] for id, (_, x) in self.model.items() if "body" in x}, set(ids)
            hits = rankings.by_keywords(texts, search.texts[row])
            lists.append(
                [(id, score) for id, score in hits if id in allowed and float(score) >= (threshold or 0)]
            )
        return lists

    def retrieve(self):
        """Searches by vector, by keywords or both, in groups and pages."""
        by, group_by = (
            self.pick(["vector", "text", "text", "both", "both"]),
            self.pick([None, None, "doc", "group"]),
        )
        least = (
            1.1 if by == "text" else {"dot": 500, "cosine": 0.1, "euclidean": 160}[self.settings["metric"]]
        )
        threshold, asked = self.pick([None, None, least]), []
        for _ in range(1 if group_by else self.pick([1, 3])):
            (where, holds), count = self.pick(FILTERS[:1] + FILTERS), self.pick([1, 2])
            texts = None if by == "vector" else [self.words(self.pick([1, 3, 6, 80])) for _ in range(count)]
            query = stores.query(
                None if by == "text" else self.vectors(count),
                self.pick([1, 5, 40]),
                where,
                threshold,
                self.pick([None, [self.ids(600) for _ in range(count)]]),
                texts=texts,
                group_by=group_by,
                group_size=self.pick([1, 3, 30]) if group_by else 1,
                offset=self.pick([0, 0, 3, 90]),
                with_vectors=True,
            )
            asked.append((query, holds))
        founds = self.collection.searches._run([query for query, _ in asked])
        values = group_by and {id: x[group_by] for id, (_, x) in self.model.items() if group_by in x}
        for ((search, _), holds), found in zip(asked, founds, strict=True):
            pages = []
            for row in range(search.count):
                excluded = set(search.exclude[row] if search.exclude else ())
                ids = [
                    id for id in self.matching(holds) if id not in excluded and (not group_by or id in values)
                ]
                lists = self.rankings(search, row, ids)
                pages.append(rankings.page(lists, ids, values, search.k, search.offset, search.group_size))
            assert found.counts == list(map(len, pages))
            assert list(zip(found.ids, found.scores.tolist(), strict=True)) == [
                x for page in pages for x in page
            ]
            assert found.vectors.tobytes() == b"".join(self.model[id][0].tobytes() for id in found.ids)

    def read(self):
        assert stores.everything(self.collection) == self.model.everything()
        ids = self.ids(10)
        assert reading.read_rows(self.collection, ids).ids == [id for id in ids if id in self.model]
        (where, holds), listed, after = self.pick(FILTERS), [], None
        while (page := reading.read_page(self.collection, parse_filter(where), after, 400)).next:
            listed, after = listed + page.ids, page.next
            self.collection.merger.merge()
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
    monkeypatch.setattr(merge_policy, "_LEAST_REVISED_BYTES", 8 << 10)
    with contextlib.ExitStack() as stack, tilemul.embedded(threads=2) as lib:
        walk = Walk(
            tmp_path,
            stack,
            lib.topk,
            list(f"{dtype}{metric}".encode()),
            dtype=dtype,
            metric=metric,
            text_field="body",
        )
        walk.search()
        walk.retrieve()
        walk.upsert(1500)
        steps = [walk.upsert, walk.update] * 5 + [walk.search] * 4
        steps += [walk.delete, walk.merge, walk.tidy, walk.restart]
        for step in walk.dice.permutation([*steps, walk.read, *[walk.retrieve] * 6] * 4):
            step()
        walk.restart()
        walk.read()
        assert stores.delete(walk.collection, IDS) == walk.model.delete(IDS)
        walk.search()
        walk.tidy()
        context = walk.collection.context
        assert (context.disk.used_bytes, context.scheduler.cache_info().bytes) == (0, 0)

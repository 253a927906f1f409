"""Collections through HTTP, on real embeddings, each with a short id and three small fields."""

import asyncio
import contextlib
import itertools
import math
import sqlite3
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

import tilemul
from benchmarks import load, real_data, vector_stores
from benchmarks.harness import Outcome, heading, outcome_of, race, row, seconds_of, shown
from benchmarks.vector_stores import K
from tilemul._contract.raw import Body
from tilemul._contract.wire import collection_encoding, messages
from tilemul._http.transport import Request, finish

_QUERIES = 256
_CONNECTIONS = 32
_CROWD_SECONDS = 2
_ROUNDS = 5
_WARMING_SEARCHES = 40  # a matrix that is searched so often is packed for the quickest scan


@dataclass(frozen=True)
class Server:
    tm: tilemul.Client
    folder: Path  # holds the data folder, `data`


@contextlib.contextmanager
def _server() -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder, tilemul.local(data_dir=Path(folder, "data")) as tm:
        yield Server(tm, Path(folder))


def _corpus(rows: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Shuffled embeddings, and others as queries. Past the real ones, they repeat with their axes rotated."""
    queries, real = np.split(np.random.default_rng(0).permutation(real_data.embeddings()), [_QUERIES])
    copies = [np.roll(real, turn, axis=1) for turn in range(math.ceil((rows or 1) / len(real)))]
    return np.concatenate(copies)[:rows], queries


def _buckets(rows: int) -> np.ndarray:
    return np.random.default_rng(1).permutation(rows) % 100


def _labels(rows: int) -> tuple[list[str], list[dict]]:
    buckets = _buckets(rows).tolist()
    fields = [{"bucket": b, "tenant": f"t{n % 1009}", "open": n % 3 == 0} for n, b in enumerate(buckets)]
    return [f"r{n}" for n in range(rows)], fields


def _settle(docs: tilemul.Collection) -> None:
    """Wait until the server, or the library, has finished what it does in the background."""
    processes = [psutil.Process(), *psutil.Process().children()]
    for _ in range(75):
        before = sum(sum(process.cpu_times()[:2]) for process in processes)
        time.sleep(0.8)  # the server waits half a second between some steps
        if sum(sum(process.cpu_times()[:2]) for process in processes) - before < 0.05:
            return
    print(f"\nWork on {docs.name} was still going on after a minute.\n")


def loaded(tm: tilemul.Client, name: str, vectors: np.ndarray) -> tilemul.Collection:
    """A new collection of these vectors, searched until it is warm. Row n has the id `rn`."""
    docs = tm.create_collection(name, vectors.shape[1])
    ids, metadata = _labels(len(vectors))
    docs.upsert(ids, vectors, metadata)
    for query in vectors[:_WARMING_SEARCHES]:
        docs.search(query, where={"open": True})
    _settle(docs)
    return docs


def _below(bound: int | None) -> dict | None:
    return None if bound is None else {"bucket": {"$lt": bound}}


def _in_turn(search: Callable, queries: np.ndarray, *arguments: object) -> Callable:
    turns = itertools.cycle(queries)
    return lambda: search(next(turns), *arguments)


def one_row(server: Server) -> None:
    heading("Collections: one row written, and the search after it")
    tm, (corpus, queries) = server.tm, _corpus(100_000)
    sizes = {rows: loaded(tm, f"rows{rows}", corpus[:rows]) for rows in (10_000, 100_000)}
    database = sqlite3.connect(server.folder / "bare.sqlite", isolation_level=None)
    database.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; CREATE TABLE rows(vector)")

    def bare(vector: np.ndarray) -> None:
        database.execute("INSERT INTO rows VALUES (?)", [vector])
        finish(tm._backend.fetch(Request("GET", "/healthz")))

    def medians(docs: tilemul.Collection, turn: int) -> np.ndarray:
        times = []
        for n, query in enumerate(queries[turn::_ROUNDS]):
            upsert = seconds_of(docs.upsert, [f"new{turn}.{n}"], query[None], [{"bucket": 0}])
            times.append([upsert, *(seconds_of(call, query) for call in (docs.search, docs.search, bare))])
        assert docs.search(query).ids[0] == f"new{turn}.{n}"
        return np.median(times, axis=0)

    rounds = np.array([[medians(docs, turn) for docs in sizes.values()] for turn in range(_ROUNDS)])
    (small_upsert, small_after, small_again, _), (upsert, after, again, floor) = rounds.transpose(1, 2, 0)
    row("upsert at 100,000 rows", outcome_of(upsert, "at 10,000 rows", small_upsert), round(1 / 1.3, 2))
    row("upsert at 100,000 rows", outcome_of(upsert, "a synced commit and an empty request", floor), 0.33)
    row("the search after it", outcome_of(after, "at 10,000 rows", small_after), round(1 / 1.3, 2))
    row("the search after it", outcome_of(after, "the same search again", again), None)
    row("that search at 10,000 rows", outcome_of(small_after, "the same search again", small_again), None)


def loading(server: Server) -> None:
    heading("Collections: loading")
    tm, (corpus, _), (ids, metadata) = server.tm, _corpus(200_000), _labels(200_000)
    ours, theirs = [], []
    for _ in range(3):
        corpus[:, 0] += 1e-3  # content that the server has would not be sent or written
        docs = tm.create_collection("loaded", corpus.shape[1])
        theirs.append(seconds_of(tm.put, corpus, "plain"))
        tm.delete("plain")
        ours.append(seconds_of(docs.upsert, ids, corpus, metadata))
        assert docs.count() == len(ids)
        docs.drop()
        _settle(docs)
    row("200,000 x 384 with metadata", outcome_of(ours, "`put`", theirs), 0.25)


def scattered(server: Server) -> None:
    heading("Collections: search after 10,000 scattered writes, a quarter of them deletes")
    tm, (corpus, queries) = server.tm, _corpus()
    docs, rng = loaded(tm, "scattered", corpus[:100_000]), np.random.default_rng(2)
    for n, (at, vector) in enumerate(zip(rng.integers(0, 100_000, 10_000), corpus[100_000:], strict=False)):
        if n % 4:
            docs.upsert([f"r{at}"], vector[None], [{"bucket": n % 100}])
        else:
            docs.delete([f"r{at}"])
    live, ids = docs.to_matrix("live")
    scores, best = tm.topk(queries, live.T, K, metric="cosine")
    for hits, its_scores, its_best in zip(docs.search(queries), scores, best, strict=True):
        assert hits.ids == [ids[at] for at in its_best]
        assert (hits.scores == its_scores).all()
    _settle(docs)
    for query in queries[:_WARMING_SEARCHES]:
        docs.search(query)
        tm.topk(query, live.T, K, metric="cosine")
    _settle(docs)
    for case, batches in (("one query", queries), ("16 queries", queries.reshape(-1, 16, queries.shape[1]))):
        plain = {"`topk`": _in_turn(lambda asked: tm.topk(asked, live.T, K, metric="cosine"), batches)}
        row(f"{case}, {len(ids):,} rows", race(_in_turn(docs.search, batches), plain, _ROUNDS), 0.85)


def _positions(docs: tilemul.Collection) -> vector_stores.Search:
    return lambda query, bound: [int(id[1:]) for id in docs.search(query, K, where=_below(bound)).ids]


def _case(bound: int | None) -> str:
    return "no filter" if bound is None else f"{bound}% match"


def _against_the_fastest(
    ours: vector_stores.Search, stores: dict[str, vector_stores.Search], bound: int | None, goal: float
) -> None:
    """Each store's result is checked. Some take seconds, so only those near the best are raced."""
    queries, seconds = _corpus(1)[1], {}
    expected = set(ours(queries[0], bound))
    for name, search in stores.items():
        start = time.perf_counter()
        assert set(search(queries[0], bound)) == expected, name
        seconds[name] = time.perf_counter() - start
        if seconds[name] < 0.5:
            seconds[name] = min(seconds_of(search, query, bound) for query in queries[1:3])
    near = [name for name in stores if seconds[name] < 2 * min(seconds.values())]
    peers = {name: _in_turn(stores[name], queries, bound) for name in near}
    row(_case(bound), race(_in_turn(ours, queries, bound), peers, _ROUNDS, 0.15), goal)


def rivals(server: Server) -> None:
    heading("Collections: one query in 100,000 rows, against exact stores in the caller's process")
    corpus, _ = _corpus(100_000)
    ours, given = (
        _positions(loaded(server.tm, "rivals", corpus)),
        (corpus, _buckets(len(corpus)), server.folder),
    )
    stores = {"FAISS": vector_stores.faiss_bitmap(*given)}
    for bound in (10, 50):
        _against_the_fastest(ours, stores, bound, 2)
    stores = {
        "LanceDB": vector_stores.lance(*given),
        "sqlite-vec": vector_stores.sqlite_vec(*given),
        "Qdrant": vector_stores.qdrant_local(*given),
    }
    for bound in (1, 10, None):
        _against_the_fastest(ours, stores, bound, 3)


def chroma(server: Server) -> None:
    heading("Collections: one query in 100,000 rows, against Chroma, which is approximate")
    corpus, queries = _corpus(100_000)
    ours = _positions(loaded(server.tm, "chroma", corpus))
    theirs = vector_stores.chroma(corpus, _buckets(len(corpus)), server.folder)
    for bound in (1, 10, None):
        recall = np.mean([len({*theirs(query, bound)} & {*ours(query, bound)}) for query in queries[:32]]) / K
        peers = {"Chroma": _in_turn(theirs, queries, bound)}
        outcome = race(_in_turn(ours, queries, bound), peers, _ROUNDS, 0.15)
        row(f"{_case(bound)}; its recall is {recall:.3f}", outcome, None)


def race_filtered_crowd(tm: tilemul.Client, corpus: np.ndarray, queries: np.ndarray) -> tuple[Outcome, str]:
    """Races filtered searches, beside a writer, against unfiltered `topk`, on the first 100,000 rows.

    The writer adds the other rows. The text gives its rate, and each side's latencies.
    """
    rows, options = corpus[:100_000], {"top_k": K, "metric": "cosine", "transpose_b": True}
    docs, stored = loaded(tm, "crowd", rows), tm.put(rows, "plain")
    for number, query in enumerate(queries[:_WARMING_SEARCHES]):
        bound = 3 * (number % _CONNECTIONS + 1)
        tm.matmul(query, stored, **options)
        best = tm.matmul(query, stored, allow=_buckets(len(rows)) < bound, **options)[1]
        assert _positions(docs)(query, bound) == best.tolist()
    _settle(docs)
    shares, fresh = np.split(queries, _CONNECTIONS), iter(enumerate(corpus[len(rows) :]))

    def post(path: str, bodies: Iterable[Body], pace_seconds: float = 0) -> Awaitable[list[float]]:
        requests = [load.request(path, bytes(body)) for body in bodies]
        return load.post_for(_CROWD_SECONDS, tm.url, requests, pace_seconds)

    async def plain() -> list[list[float]]:
        bodies = ([messages.encode_request(query, "plain", options) for query in share] for share in shares)
        return await asyncio.gather(*(post("matmul", each) for each in bodies))

    async def filtered() -> list[list[float]]:
        """Filters match 3% to 96% of the rows. Ten writers add ten rows a second each, one at a time."""
        posts = []
        for number, share in enumerate(shares, 1):
            bodies = [
                collection_encoding.encode({"where": _below(3 * number)}, queries=each) for each in share
            ]
            posts.append(post("collections/crowd/search", bodies))
        for _ in range(10):
            added = itertools.islice(fresh, 11 * _CROWD_SECONDS)
            bodies = [
                collection_encoding.encode_upsert([n], each[None], [b'{"bucket":0}']) for n, each in added
            ]
            posts.append(post("collections/crowd/upsert", bodies, pace_seconds=0.1))
        return (await asyncio.gather(*posts))[:_CONNECTIONS]

    rounds = [[np.concatenate(asyncio.run(side())) for side in (filtered, plain)] for _ in range(_ROUNDS)]
    sides = list(zip(*rounds, strict=True))
    ours, theirs = ([times.mean() / _CONNECTIONS for times in side] for side in sides)
    text = f"{(docs.count() - len(rows)) / _ROUNDS / _CROWD_SECONDS:.0f} rows a second arrived"
    for name, side in zip(("filtered", "`topk`"), sides, strict=True):
        p50, p99 = np.percentile(np.concatenate(side), [50, 99])
        text += f"; {name} p50 {shown(p50)}, p99 {shown(p99)}"
    return outcome_of(ours, "unfiltered `topk`", theirs), text


def crowd(server: Server) -> None:
    heading(f"Collections: {_CONNECTIONS} connections, 100,000 rows; the time is for each search")
    outcome, text = race_filtered_crowd(server.tm, *_corpus())
    row("each with its own filter, and a writer", outcome, 0.6)
    print(f"\n{text}.")


def _verdict(value: float, limit: float) -> str:
    return f"the goal is under {limit:g}" + ("" if value < limit else ", **short**")


def _folder_bytes(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_blocks * 512
    return total


def footprint(server: Server) -> None:
    print("\n## Collections: memory and disk\n")
    tm, (corpus, queries) = server.tm, _corpus(200_000)
    [process] = psutil.Process().children()

    def own_bytes() -> int:
        """Without the cache and the stored files, which are shared mappings."""
        memory = process.memory_info()
        return memory.rss - memory.shared

    before = own_bytes()
    loaded(tm, "warm", corpus[-20_000:])
    print(
        f"A collection of 20,000 rows costs a new server {(own_bytes() - before) / 2**20:.0f} MiB, with the "
        "scan's buffers and those of BLAS, which all later ones share."
    )
    for name in ("first", "second"):
        before, docs = own_bytes(), loaded(tm, name, corpus)
        for bound, query in enumerate(queries[:100]):
            docs.search(query, where=_below(bound))
        _settle(docs)
        per_row = (own_bytes() - before) / len(corpus)
        print(f"The {name} of 200,000 rows then costs {per_row:.0f} bytes a row; {_verdict(per_row, 200)}.")
    for docs in tm.collections():
        docs.drop()

    rows, rng = 50_000, np.random.default_rng(3)
    docs, (ids, metadata) = loaded(tm, "disk", corpus[:rows]), _labels(rows)
    live_bytes, peak_bytes = corpus[:rows].nbytes + len(str(ids) + str(metadata)), 0
    for turn in range(1, 11):
        for part in np.split(rng.permutation(rows), 25):
            docs.upsert([ids[at] for at in part], corpus[part + turn * 10_000], [metadata[at] for at in part])
            peak_bytes = max(peak_bytes, _folder_bytes(server.folder / "data"))
    _settle(docs)
    peak, end = peak_bytes / live_bytes, _folder_bytes(server.folder / "data") / live_bytes
    print(
        f"Through ten rewrites of {rows:,} rows in random order, the disk held at most {peak:.2f} times "
        f"the live data, and {end:.2f} times at the end; {_verdict(peak, 2.5)}."
    )


SUITES = {
    f"collection_{suite.__name__}": suite
    for suite in (one_row, loading, scattered, rivals, chroma, crowd, footprint)
}
CONTEXT = _server

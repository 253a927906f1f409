"""What a request costs beyond its arithmetic, through the SDK. The large operand is stored and warm."""

import contextlib
import itertools

import tilemul
from benchmarks.harness import Outcome, check, compare, dense_limit, heading, normal, race, row
from tilemul._http.transport import Request, finish
from tilemul_service._ray.cluster import Cluster
from tilemul_service._settings import Settings

_QUICK = {"rounds": 7, "burst": 0.12}


def _small_products(tm: tilemul.Client) -> None:
    x, weights = normal(1, 64), normal(64, 64, seed=1)
    stored = tm.put(weights)

    def health() -> None:
        finish(tm._backend.fetch(Request("GET", "/healthz")))

    def on_workers() -> object:
        return tm.matmul(x, stored, placement="workers")

    for result in (x @ stored, on_workers()):
        check(result, x @ weights)
    row("1 x 64 x 64", race(lambda: x @ stored, {"`/healthz`": health}, **_QUICK), round(1 / 1.5, 2))
    with contextlib.closing(Cluster.start(Settings(workers=1))) as cluster:  # a Ray of the server's own kind
        import ray

        empty = cluster._roster.workers[0].actor.__ray_ready__
        parts = [health, lambda: ray.get(empty.remote())]
        in_turn = {"`/healthz`, then an empty Ray actor call": lambda: [part() for part in parts]}
        row('the same, `placement="workers"`', race(on_workers, in_turn, **_QUICK), round(1 / 1.5, 2))
        # Each alone stays in the caches, which no path through both can.
        first, second = (race(on_workers, {"": part}, rounds=5, burst=0.1) for part in parts)
        ratios = [x + y for x, y in zip(first.ratios, second.ratios, strict=True)]
        apart = Outcome(first.ours, "those two, timed apart", first.theirs + second.theirs, ratios)
        row("the same", apart, round(1 / 1.5, 2))


def _search(tm: tilemul.Client) -> None:
    corpus, queries = normal(100_000, 384), itertools.cycle(normal(64, 1, 384, seed=1))
    with tilemul.embedded() as library:
        remote, local, query = tm.put(corpus).T, library.put(corpus).T, next(queries)
        check(tm.topk(query, remote, 10)[1], library.topk(query, local, 10)[1], 0)
        rival = {"the same, embedded": lambda: library.topk(next(queries), local, 10)}
        outcome = race(lambda: tm.topk(next(queries), remote, 10), rival, **_QUICK)
    row("top 10 of 100,000 x 384, one query", outcome, None)


def _dense(tm: tilemul.Client) -> None:
    a, b = normal(4096, 4096), normal(4096, 4096, seed=1)
    left, right = tm.put(a), tm.put(b)
    for rows, goal, rounds in [(1, 0.8, 5), (8, 1.6, 5), (4096, 0.93, 3)]:
        x, given = a[:rows], a[:rows] if rows < len(a) else left
        compare(
            f"float32 {rows} x 4096 x 4096",
            lambda given=given: given @ right,
            {"NumPy in process": lambda x=x: x @ b},
            goal,
            dense_limit(rows, 4096, 4096, "float32"),
            rounds=rounds,
        )


def requests(tm: tilemul.Client) -> None:
    heading("Service: the cost of a request")
    for cases in (_small_products, _search, _dense):
        cases(tm)


SUITES = {"requests": requests}
CONTEXT = tilemul.local

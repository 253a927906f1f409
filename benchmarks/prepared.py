"""The engine alone, with no HTTP or Ray call in the way, reading shards that lie in Ray's object store."""

import contextlib
import functools
import math
from collections.abc import Iterator
from unittest import mock

import numpy as np
from tilemul_workers._planning.facts import Facts
from tilemul_workers._planning.lowering import Room, lower

from benchmarks.hardware import THREADS
from benchmarks.harness import Call
from tilemul._contract.options import parse_options
from tilemul._contract.sparse import canonical, is_sparse
from tilemul_service._process.settings import Settings
from tilemul_service._ray.cluster import Cluster, Shard
from tilemul_workers._cache.directory import ShardCache
from tilemul_workers._engine.engine import Engine
from tilemul_workers._engine.native import FEATURES
from tilemul_workers._planning.plan import plan
from tilemul_workers._product.request import Operand
from tilemul_workers._product.validate import validate
from tilemul_workers._running.assembly import Assembly
from tilemul_workers._running.loader import Supply
from tilemul_workers._running.replay import can_replay
from tilemul_workers._running.run import Run, allocate


def _call(cluster: Cluster, engine: Engine, a, b, stored: str = "b", **options) -> Call:
    """Only the stored side is prepared beforehand, and each call makes a new result."""
    operands = [
        Operand(canonical(x) if is_sparse(x) else x, name if name in stored else None)
        for name, x in zip("ab", (a, b), strict=True)
    ]
    product = validate(*operands, parse_options(options), 1 << 40)
    (node,), cache = cluster.nodes(), ShardCache()
    with mock.patch("tilemul_workers._planning.plan._SERVICE_BYTES", math.inf):  # whatever its size
        schedule = plan(lower(product, FEATURES, Facts(), Room()), [node], cache.is_ready, math.inf)
    assert cache.pin(schedule.claims, {node.id: node.cache_bytes})
    run = Run(product, None, None)
    supply = Supply(schedule, cache, cluster, run)

    def prepare(source: Supply) -> list:
        prepared = [(planned, *source.buffers(planned, node.id)) for planned in schedule.tiles]
        return [
            (
                planned,
                Assembly(schedule, allocate(product)).tile(planned, layout, THREADS),
                [x.view if isinstance(x, Shard) else x for x in buffers],
            )
            for planned, layout, buffers in prepared
        ]

    tiles, inline = prepare(supply), product.a if stored == "b" else product.b
    # Where the inline side has to be converted or packed, that is part of every call.
    repeats = (
        not schedule.wide.cached or schedule.work.narrow.flips_sign_bit or inline.matrix.dtype.kind == "i"
    )

    _, first_tile, (narrow, *shards) = tiles[0]
    bound = engine.bind(first_tile, shards)
    if can_replay(schedule, bound) and not repeats and not schedule.narrow.cached:
        return lambda: next(iter(bound.run(narrow).values()))

    def call() -> np.ndarray:
        run.spans.clear()
        out = allocate(product)
        assembly = Assembly(schedule, out)
        for planned, tile, buffers in prepare(Supply(schedule, cache, cluster, run)) if repeats else tiles:
            target = assembly.target(planned)
            arrays = engine.run(tile, buffers, target)
            if target is None:
                assembly.add(planned, arrays)
        return next(iter(out.values()))

    return call


@contextlib.contextmanager
def engine_calls() -> Iterator:
    cluster = Cluster.start(Settings())
    try:
        yield functools.partial(_call, cluster, Engine(THREADS))
    finally:
        cluster.close()

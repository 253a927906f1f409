"""Holds a product on the GPU to the same product on the CPU."""

import contextlib

import numpy as np
import scipy.sparse

import tilemul
from tests.gpu.device import release_scratch
from tests.workers.tiles import bits


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def counters(lib):
    return lib._library.scheduler.counters


def gpu_of(lib):
    return lib._library._backend.nodes()[1].engine


@contextlib.contextmanager
def pieces_of(lib, nbytes):
    """Small pieces cut a small tile as the real ones cut a large one."""
    gpu = gpu_of(lib)
    usual, gpu.space.piece_bytes = gpu.space.piece_bytes, nbytes
    release_scratch(gpu)
    try:
        yield
    finally:
        gpu.space.piece_bytes = usual


def _plain(result):
    if scipy.sparse.issparse(result):
        result = result.data, result.indices, result.indptr
    return [(x.dtype, bits(x)) for x in (result if isinstance(result, tuple) else [result])]


def outcome(multiply, *operands, **options):
    try:
        return _plain(multiply(*operands, **options))
    except tilemul.ResultOverflowError:
        return "overflow"


def assert_same_bits(lib, a, b, stored="b", kernel="cuda", **options):
    """Also that the GPU did compute it."""
    left, right = lib.put(a) if "a" in stored else a, lib.put(b.T).T if "b" in stored else b
    before = counters(lib).copy()
    found = outcome(lib.matmul, left, right, kernel=kernel, **options)
    assert found == outcome(tilemul.matmul, a, b, **options)
    assert counters(lib)["gpu_fallbacks"] == before["gpu_fallbacks"]
    assert (
        found == "overflow"
        or counters(lib)["gpu_products"] + counters(lib)["replays"]
        > before["gpu_products"] + before["replays"]
    )

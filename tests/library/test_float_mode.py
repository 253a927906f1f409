"""No bit depends on whether another library has set the thread to flush subnormals, or round another way."""

import asyncio
import contextlib
import ctypes
import platform

import numpy as np
import pytest
import scipy.sparse

import tilemul

pytestmark = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="sets MXCSR"
)
MODES = {"flush": 0x8040, "down": 0x2000, "up": 0x4000, "to zero": 0x6000}

random = np.random.default_rng(0)
USUAL, CORPUS = random.standard_normal((3, 40), np.float32), random.standard_normal((2000, 40), np.float32)
TINY, BIAS = USUAL * np.float32(1e-41), random.standard_normal(2000) * 1e-41
DOUBLES = np.vstack([random.standard_normal((2, 40)) * 1e-41, random.standard_normal((2, 40))])
DEEP = (random.standard_normal((2, 70_000)) * [[1e-22], [1]]).astype(np.float32)
SPARSE = scipy.sparse.csr_array(np.vstack([TINY, USUAL]))
CUTOFF = np.float32(1e-40)


def mxcsr():
    ctypes.CDLL(None).fegetenv(environment := (ctypes.c_uint32 * 8)())
    return environment


@contextlib.contextmanager
def mode_set(bits):
    before = mxcsr()
    ctypes.CDLL(None).fesetenv((ctypes.c_uint32 * 8)(*before[:7], before[7] | bits))
    try:
        yield
        assert mxcsr()[7] & bits == bits
    finally:
        ctypes.CDLL(None).fesetenv(before)


def searched(tm):
    docs = tm.create_collection("modes", 40)
    try:
        docs.upsert(range(4), DOUBLES)
        return docs.get(range(4)).vectors, *(np.asarray(x.scores) for x in docs.search(TINY, k=4))
    finally:
        docs.drop()


def results(tm):
    stored = tm.put(CORPUS).T
    return [
        tm.matmul(TINY, stored, bias=BIAS),
        tm.matmul(USUAL, stored, scale=1e-40, clamp=(-3e-40, 3e-40)),
        tm.matmul(USUAL, stored, out_dtype="float16", bias=0.1),
        tm.matmul(TINY, stored, metric="cosine"),
        tm.matmul(TINY, TINY.T, metric="euclidean"),
        tm.matmul(DOUBLES[:, :8], TINY[:, :8].T),
        tm.matmul(DEEP, DEEP.T, bias=1e-41),
        tm.matmul(TINY, stored, threshold=CUTOFF).data,
        tm.matmul(SPARSE, SPARSE.T, metric="cosine").data,
        *tm.topk(TINY, stored, 2),
        *tm.topk(USUAL, stored, 2, metric="cosine", out_dtype="float16"),
        tm.prepare(stored, bias=BIAS)(TINY),
        tm.put(DOUBLES, dtype="float32").download(),
        *searched(tm),
    ]


def as_bytes(arrays):
    return [array.tobytes() for array in arrays]


@pytest.mark.parametrize("mode", MODES)
def test_embedded(lib, mode):
    with mode_set(MODES[mode]), tilemul.embedded() as other:
        found = results(other)
    assert as_bytes(found) == as_bytes(results(lib))


@pytest.mark.parametrize("mode", ["flush", "up"])
def test_what_a_servers_clients_convert(tm, mode):
    async def stored():
        async with tilemul.AsyncClient(tm.url) as client:
            return await (await client.put(DOUBLES, dtype="float32")).download()

    with mode_set(MODES[mode]):
        found = [*results(tm), asyncio.run(stored())]
    assert as_bytes(found) == as_bytes([*results(tm), DOUBLES.astype(np.float32)])

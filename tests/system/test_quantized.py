"""Products with quantized weights have the same bits through every door."""

import asyncio

import numpy as np
import pytest
import scipy.sparse
import tritonclient.http as triton
from numpy.testing import assert_array_equal

import tilemul
from tests.quantized import EXAMPLES, example
from tests.servers import running_server
from tests.wire import connect, workers_suspended

X = np.random.default_rng(1).normal(size=(5, 101)).astype(np.float32)
OPTIONS = [
    {},
    {"bias": np.arange(37.0), "scale": 0.5, "clamp": (0, 20), "out_dtype": "float16"},
    {"top_k": 3},
    {"top_k": 3, "metric": "cosine", "allow": np.arange(37) % 3 > 0},
    {"top_k": 3, "metric": "euclidean", "exclude": [[0], [1, 2], [], [], [3]]},
    {"threshold": 5},
]


def assert_same_result(found, wanted):
    if isinstance(wanted, tuple):
        for pair in zip(found, wanted, strict=True):
            assert_array_equal(*pair, strict=True)
    elif scipy.sparse.issparse(wanted):
        assert_array_equal(found.toarray(), wanted.toarray(), strict=True)
    else:
        assert_array_equal(found, wanted, strict=True)


def check_every_spelling(tm, q, tmp_path, **placed):
    w, flipped = tm.put(q), tm.put(q.T)
    path = w.download(tmp_path / "w.safetensors")
    for options in OPTIONS:
        rounded = options | {"quantize_activations": options.get("metric") != "euclidean"}
        for given, wanted in (
            (options, tilemul.matmul(X, q.dequantize().T, **options)),
            (rounded, tilemul.matmul(X, q.T, **rounded)),
        ):
            for b in (w.T, flipped, q.T):
                assert_same_result(tm.matmul(X, b, **given, **placed), wanted)
            assert_same_result(tm.matmul(X, path, transpose_b=True, **given, **placed), wanted)
            assert_same_result(tm.prepare(q.T, **given, **placed)(X), wanted)


@pytest.mark.parametrize("kind", EXAMPLES)
def test_stored_inline_and_in_a_file(any_tm, kind, tmp_path):
    check_every_spelling(any_tm, example(kind), tmp_path)


def test_on_rays_workers(ray_tm, tmp_path):
    check_every_spelling(ray_tm, example("zero points"), tmp_path, placement="workers")


def test_rays_cache_holds_half_a_byte_a_value(ray_tm):
    q, x = example("symmetric", 4096, 1024), np.ones((3, 1024), np.float32)
    w = ray_tm.put(q)
    ray_tm.clear_cache()
    for rounds in (False, True):
        found = ray_tm.matmul(x, w.T, placement="workers", cache_b="always", quantize_activations=rounds)
        assert_array_equal(found, tilemul.matmul(x, q.T, quantize_activations=rounds))
    assert q.codes.nbytes <= ray_tm.cache().bytes < 1.3 * q.nbytes


def test_every_other_product_is_that_of_the_float_weights(any_tm):
    q = example("offsets")
    w, weights = any_tm.put(q), q.dequantize()
    sparse, across = scipy.sparse.csr_array(X.clip(0)), X[:, :37]
    products = [
        lambda m: (m, X.T),
        lambda m: (m, X[0]),
        lambda m: (X[0], m.T),
        lambda m: (across, m),
        lambda m: (m.T, across.T),
        lambda m: (m, m.T),
        lambda m: (m.T, m),
        lambda m: (np.stack([X, -X]), m.T),
        lambda m: (m, np.stack([X.T, -X.T])),
        lambda m: (X[:0], m.T),
        lambda m: (sparse, m.T),
        lambda m: (m, sparse.T),
        *(lambda m, dtype=dtype: ((9 * X).astype(dtype), m.T) for dtype in ("float16", "float64", "int8")),
    ]
    for operands in products:
        for m in (w, q):
            assert_same_result(any_tm.matmul(*operands(m)), tilemul.matmul(*operands(weights)))
    wanted, out = tilemul.matmul(X, weights.T), np.empty((5, 37), np.float32)
    for found in (X @ w.T, X @ q.T, (q @ X.T).T, w.matvec(X.T).T, any_tm.matmul(X, w.T, out=out)):
        assert_array_equal(found, wanted)
    assert_array_equal(any_tm.matmul(X, w.T, store_as="quantized-result").download(), wanted)
    assert_same_result(any_tm.matmul(w, w.T, top_k=2), tilemul.matmul(weights, weights.T, top_k=2))
    assert "4 bits in groups of 16" in str(any_tm.explain(X, w.T, cache_b="always"))


@pytest.mark.parametrize("option", ["bias", "allow", "b_zero_point"])
def test_they_are_no_options_value(any_tm, option):
    w = any_tm.put(example("symmetric"))
    with pytest.raises(tilemul.InvalidRequestError, match=option):
        any_tm.matmul(X, w.T, top_k=1, **{option: w})


def test_the_async_client_and_tritons(server, tm):
    q = example("symmetric")

    async def multiply():
        async with tilemul.AsyncClient(server.url) as client:
            w = await client.put(q.T, "quantized-model")
            return await (X @ w), await client.matmul(X, q.T), await (q @ await client.put(X.T))

    for found, transposes in zip(asyncio.run(multiply()), (False, False, True), strict=True):
        assert_array_equal(found.T if transposes else found, X @ q.T)
    rows = triton.InferInput("A", [*X.shape], "FP32").set_data_from_numpy(X)
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
        assert client.get_model_metadata("quantized-model")["inputs"][0]["shape"] == [-1, 101]
        for rounds in (False, True):
            reply = client.infer("quantized-model", [rows], parameters={"quantize_activations": rounds})
            assert_array_equal(reply.as_numpy("C"), tilemul.matmul(X, q.T, quantize_activations=rounds))


def test_unfinished_jobs_survive_sigkill(tmp_path):
    q, options = example("zero points"), {"placement": "workers", "quantize_activations": True}
    with (
        running_server("--workers", 1, data_dir=tmp_path) as server,
        tilemul.Client(server.url) as tm,
        connect(server) as http,
        workers_suspended(http),
    ):
        ids = [tm.submit(X, b, **options).id for b in (q.T, tm.put(q, "w").T)]
        server.process.kill()
        server.process.wait()
    with running_server("--workers", 1, data_dir=tmp_path) as server, tilemul.Client(server.url) as tm:
        for id in ids:
            assert_array_equal(tm.job(id).result(), tilemul.matmul(X, q.T, quantize_activations=True))

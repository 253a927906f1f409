"""Metrics, masks and thresholds, against the full product."""

import functools
import math
import re

import numpy as np
import pytest
import scipy.sparse
import scipy.spatial
from hypothesis import given, settings, strategies as st

import tilemul
from tests.library.selections import assert_selects, candidates, unrounded
from tests.library.test_embedded import counters, normal
from tests.workers.test_scan import KINDS, vectors
from tests.workers.tiles import bits
from tilemul_workers._engine.native import families
from tilemul_workers._operands.dense import DenseSide
from tilemul_workers._ops import threshold

METRICS = st.sampled_from(["dot", "cosine", "euclidean"])


def lines(kind, random, count, depth, dtype):
    with np.errstate(all="ignore"):
        if np.dtype(dtype).kind in "iu" or kind == "whole":
            return random.integers(0, 4, (count, depth)).astype(dtype)
        if kind == "far from the origin":
            return (1e4 + vectors("duplicates", random, count, depth)).astype(dtype)
        return vectors(kind, random, count, depth).astype(dtype)


@st.composite
def requests(draw, kernels):
    """Operands and options. Some shapes take the 8-bit scan, and some the plain one."""
    random = np.random.default_rng(draw(st.integers(0, 10**6)))
    rows, depth, columns = draw(
        st.sampled_from([(1, 40, 1700), (7, 33, 2100), (40, 5, 40), (9, 300, 90), (530, 32, 530)])
    )
    dtype = draw(st.sampled_from(["float32", "float32", "float64", "float16", "bfloat16", "uint8", "int32"]))
    kernel = draw(st.sampled_from(kernels))
    # The reference's float sums depend on a product's shape, so it gets values whose sums are exact.
    kind = "whole" if kernel == "numpy" else draw(KINDS | st.just("far from the origin"))
    b = lines(kind, random, columns, depth, dtype)
    a = (
        b
        if rows == columns
        else np.concatenate([b[:2], lines(kind, random, rows, depth, dtype)])[-rows - 1 : -1]
    )
    options = {"metric": draw(METRICS), "kernel": kernel}
    optional = {
        "largest": st.booleans(),
        "bias": st.just(random.integers(-2, 3, columns)),
        "allow": st.sampled_from([0, 0.002, 0.02, 0.5]).map(lambda share: random.random(columns) < share),
        "exclude": st.sampled_from([0.01, 0.9]).map(
            lambda share: scipy.sparse.random_array((rows, columns), density=share, rng=random).rint().tocsr()
        ),
        "pairs": st.sampled_from(["off_diagonal", "upper"] if rows == columns else ["all"]),
    }
    options |= draw(st.fixed_dictionaries({}, optional=optional))
    wants = draw(st.sampled_from(["top_k", "threshold", "top_k threshold", "top_k sparse_result"])).split()
    if "top_k" in wants:
        options |= {"top_k": draw(st.sampled_from([1, 1, 3, 100])), "sparse_result": "sparse_result" in wants}
    quantile = draw(st.sampled_from([0.0, 0.002, 0.5, 0.998, 1.0])) if "threshold" in wants else None
    return a, b.T, options, quantile, draw(st.sampled_from(["b", "b", "a", "ab", ""]))


def check(client, request, **more):
    a, b, options, quantile, stored = request
    scores, final = unrounded(client, a, b, options)
    if quantile is not None:  # so it equals a score
        finite = np.sort(scores[np.isfinite(scores)])
        options = options | {
            "threshold": finite[int(quantile * (len(finite) - 1))].item() if len(finite) else 0
        }
    left, right = (client.put(a) if "a" in stored else a), (client.put(b.T).T if "b" in stored else b)
    assert_selects(
        client.matmul(left, right, **options, **more), scores, final, candidates(scores, options), options
    )


@settings(max_examples=400)
@given(request=requests(families()))
def test_a_selection_is_a_mask_and_a_stable_sort_of_the_product(request):
    with tilemul.embedded() as lib:
        check(lib, request)


@settings(max_examples=120)
@given(request=requests([None]), placement=st.sampled_from(["auto", "workers"]))
def test_so_it_is_through_http_and_on_the_workers(ray_tm, request, placement):
    check(ray_tm, request, placement=placement)


@settings(max_examples=40)
@given(
    metric=METRICS,
    dtype=st.sampled_from(["float32", "float64", "float16", "int8", "int64"]),
    depth=st.sampled_from([1, 300, 66_000]),
)
def test_metrics_have_the_same_bits_everywhere_and_scipys_values(ray_tm, metric, dtype, depth):
    a, b = (3 * normal(5, depth)).astype(dtype), (3 * normal(19, depth)).astype(dtype)
    b[0], b[1] = a[0], 0
    out = {"metric": metric, "out_dtype": "float32" if dtype == "float16" else None}
    found = ray_tm.matmul(a, b.T, placement="workers", **out)
    for kernel in families()[:-1]:
        assert bits(tilemul.matmul(a, b.T, kernel=kernel, **out)) == bits(found)
    assert bits(tilemul.matmul(b, a.T, cache_a="always", **out).T) == bits(found)
    if metric != "dot":
        assert found.dtype == ("float64" if dtype in ("float64", "int64") else "float32")
        with np.errstate(all="ignore"):
            distances = scipy.spatial.distance.cdist(a.astype(float), b.astype(float), metric)
        expected = distances if metric == "euclidean" else np.nan_to_num(1 - distances)
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)
        np.testing.assert_allclose(tilemul.matmul(a, b.T, kernel="numpy", **out), found, rtol=1e-5, atol=1e-5)
        assert (
            found[0, 0] == 0 if metric == "euclidean" else (found[:, 1] == 0).all() and abs(found).max() <= 1
        )
        options = {"top_k": 3, "metric": metric, "allow": np.arange(19) % 3 > 0}
        scores, final = unrounded(ray_tm, a, b.T, options)
        assert_selects(
            ray_tm.matmul(a, ray_tm.put(b).T, **options), scores, final, candidates(scores, options), options
        )


@pytest.mark.parametrize("options", [{}, {"metric": "cosine"}, {"metric": "euclidean"}], ids=str)
@pytest.mark.parametrize("selection", ["top_k", "threshold", "allow", "exclude"])
def test_metrics_masks_and_thresholds_keep_the_8_bit_scan(lib, options, selection):
    offset = 1e4 * (options.get("metric") == "euclidean")
    corpus, queries = offset + normal(20_000, 64), offset + normal(8, 64)
    stored, best = lib.put(corpus).T, tilemul.topk(queries, corpus.T, 5, **options)[0]
    options = (
        options
        | {
            "top_k": {"top_k": 5},
            "threshold": {"threshold": np.median(best[:, -1])},
            "allow": {"top_k": 5, "allow": np.arange(20_000) % 3 == 0},
            "exclude": {"top_k": 5, "exclude": scipy.sparse.random_array((8, 20_000), density=0.01, rng=0)},
        }[selection]
    )
    assert lib.explain(queries, stored, **options).kernel.endswith("_scan")
    scores, final = unrounded(lib, queries, corpus.T, options)
    assert_selects(
        lib.matmul(queries, stored, **options), scores, final, candidates(scores, options), options
    )
    assert int(re.search(r"(\d+)% in 8 bits", lib.explain(queries, stored, **options).scan)[1]) >= 80


def test_a_stored_matrixs_norms_are_computed_once_and_a_cosine_stays_prepared(lib, monkeypatch):
    calls, find = [], DenseSide._norms
    monkeypatch.setattr(DenseSide, "_norms", lambda side, dtype: calls.append(side.name) or find(side, dtype))
    corpus = normal(150_000, 32)
    stored = lib.put(corpus).T
    found = [lib.topk(corpus[:2] * scale, stored, 1, metric="cosine") for scale in (1, 2, 4, 8, 16)]
    assert {(values.tobytes(), indices.tobytes()) for values, indices in found} == {
        (found[0][0].tobytes(), np.arange(2).tobytes())
    }
    assert (calls.count("b"), counters(lib)["replays"] > 0) == (1, True)


def test_a_narrow_allow_reads_only_its_columns(lib):
    stored, allow = lib.put(normal(20_000, 64)).T, np.arange(20_000) % 200 == 7
    plan = lib.explain(normal(4, 64), stored, top_k=3, allow=allow)
    assert (plan.b.packed_bytes < 200 * 64 * 4, "only the 100 lines" in plan.b.reason) == (True, True)
    assert allow[lib.topk(normal(4, 64), stored, 3, allow=allow)[1]].all()
    assert lib.cache().misses == 0


def test_requests_with_different_masks_merge(lib):
    corpus, random = normal(3000, 40), np.random.default_rng(0)
    stored, asked = lib.put(corpus).T, []
    for index in range(12):
        x = normal(1 + index % 3, 40) + index
        masks = {
            "allow": random.random(3000) < 0.5,
            "exclude": scipy.sparse.random_array((len(x), 3000), density=0.3, rng=random),
        }
        kept = dict(list(masks.items())[index % 2 : index % 4])
        asked.append((x, kept | ({"top_k": 4} if index < 8 else {"threshold": 20})))
    library = lib._library
    with library.scheduler.batcher.turn:
        runs = [library.scheduler.submit(lib._backend._check(x, stored, options)) for x, options in asked]
    results = [tilemul._sdk.operands.as_result(run.future.result()) for run in runs]
    assert (counters(lib)["merges"], counters(lib)["merged_products"]) == (2, 12)
    for found, (x, options) in zip(results, asked, strict=True):
        scores = lib.matmul(x, corpus.T)
        assert_selects(found, scores, scores, candidates(scores, options), options)


@pytest.mark.parametrize("metric", ["dot", "cosine", "euclidean"])
@pytest.mark.parametrize("pairs", ["all", "off_diagonal", "upper"])
def test_a_matrix_against_itself_computes_each_pair_once(ray_tm, metric, pairs):
    x = normal(2500, 32)
    stored, scores = ray_tm.put(x), ray_tm.matmul(x, x.T, metric=metric)
    options = {
        "metric": metric,
        "pairs": pairs,
        "threshold": {"dot": 18, "cosine": 0.5, "euclidean": 5}[metric],
    }
    for client, left in [(ray_tm, stored), (ray_tm, x), (tilemul, x)]:
        found = client.matmul(left, left.T, **options, **{"placement": "workers"} if left is stored else {})
        assert_selects(found, scores, scores, candidates(scores, options), options)


def test_what_lies_below_the_diagonal_is_not_computed(lib):
    huge = np.broadcast_to(np.float32(0), (500_000, 384))
    whole = lib.explain(huge, huge[1:].T, threshold=1).tiles
    for pairs in ("all", "off_diagonal", "upper"):
        assert lib.explain(huge, huge.T, threshold=1, pairs=pairs).tiles < 0.7 * whole
    a, b = np.ones((2, 3000, 1), np.int64)
    a[-1], b[0] = 2**40, 2**40  # only the bottom left corner overflows, and within one tile
    assert lib.matmul(a, b.T, threshold=2, pairs="upper").nnz == 0
    with pytest.raises(tilemul.ResultOverflowError):
        lib.matmul(a, b.T, threshold=2)


@pytest.mark.parametrize("client", ["lib", "tm"])
def test_a_tile_that_finds_too_much_is_cut_up_and_the_parts_join_in_order(request, monkeypatch, client):
    monkeypatch.setattr(threshold, "_WAITING_BYTES", 1 << 20)
    client, a, b = request.getfixturevalue(client), normal(2600, 3), normal(3, 3000)
    scores, found = tilemul.matmul(a, b), client.matmul(a, b, threshold=-1.5)
    assert np.array_equal(found.indices, np.nonzero(scores >= -1.5)[1])
    assert np.array_equal(found.data, scores[scores >= -1.5])


def test_passing_the_limit_stops_a_sparse_product_early(lib, monkeypatch):
    monkeypatch.setattr(lib._library, "max_result_bytes", 1 << 20)
    line = np.ones((100_000, 1), np.float32)
    with pytest.raises(
        tilemul.TooLargeError, match=r"passed the limit of 1,048,576 bytes.*stricter threshold"
    ):
        lib.matmul(line, line.T.copy(), threshold=0)


@pytest.mark.parametrize(
    ("given", "kept"),
    [(2.5, [3]), (3, [3]), (-math.inf, [1, 2, 3]), (math.inf, []), (2**40, []), (-(2**40), [1, 2, 3])],
)
def test_any_number_is_a_threshold_for_integers(lib, given, kept):
    a, b = np.int8([[1]]), np.int8([[1, 2, 3]])
    assert lib.matmul(a, b, threshold=given).data.tolist() == kept
    assert lib.matmul(a, -b, threshold=-given, largest=False).data.tolist() == [-value for value in kept]


def test_vectors_stacks_and_empty_products(lib):
    matrix, allow = np.float32([[1, 0], [0, 0], [3, 0]]), [True, True, False]
    for a, b in [(matrix, np.float32([1, 0])), (np.float32([1, 0]), matrix.T)]:
        assert lib.topk(a, b, 3, allow=allow)[1].tolist() == [0, 1, -1]
        assert lib.topk(a, b, 1, exclude=[0, 0, 1])[1].tolist() == [0]
        found = lib.matmul(a, b, threshold=0, allow=allow)
        assert (found.shape, found.data.tolist()) == ((1, 3), [1, 0])  # a kept zero is stored
    stack = normal(4, 3, 5)
    for metric in ("dot", "cosine", "euclidean"):
        ask = functools.partial(lib.topk, k=3, metric=metric, allow=allow)
        for other in (stack.mT, stack[0].T):
            each = [ask(x, y)[0] for x, y in zip(stack, np.broadcast_to(other, (4, 5, 3)), strict=True)]
            assert bits(ask(stack, other)[0]) == bits(np.stack(each))
    for rows, depth, columns in [(0, 2, 3), (3, 2, 0), (2, 0, 2)]:
        for options in ({"threshold": 0}, {"top_k": 5, "sparse_result": True, "metric": "cosine"}):
            found = lib.matmul(np.ones((rows, depth)), np.ones((depth, columns)), **options)
            assert (found.shape, found.nnz) == ((rows, columns), rows * columns)


@pytest.mark.parametrize("side", "ab")
@pytest.mark.parametrize(
    "options", [{"top_k": 3}, {"threshold": 0.2}, {"top_k": 30, "threshold": 0}], ids=str
)
def test_a_sparse_operand_takes_cosine_and_masks_too(lib, side, options):
    sparse, dense = scipy.sparse.random_array((60, 30), density=0.1, rng=0), normal(50, 30, dtype="float64")
    a, b = (sparse, dense.T) if side == "a" else (dense, sparse.T)
    options = options | {"metric": "cosine", "allow": np.arange(b.shape[1]) % 4 > 0}
    scores = lib.matmul(a, b, metric="cosine")
    plain = [x.toarray() if scipy.sparse.issparse(x) else x for x in (a, b)]
    np.testing.assert_allclose(scores, lib.matmul(*plain, metric="cosine"), atol=1e-14)
    assert_selects(lib.matmul(a, b, **options), scores, scores, candidates(scores, options), options)


@pytest.mark.parametrize(("rows", "columns"), [(1, 9), (5, 1), (5, 9000), (700, 40), (300, 3000)])
def test_allow_may_have_a_row_for_each_row(lib, rows, columns):
    a, b, dice = normal(rows, 40), normal(40, columns), np.random.default_rng(0)
    allow = dice.random((rows, columns)) < dice.choice([0, 0.01, 0.5, 1], (rows, 1))
    stored, sparse = lib.put(b), scipy.sparse.csr_array
    for left, right in [(a, b), (a, stored), (a, stored), (lib.put(a), b), (sparse(a), sparse(b))]:
        scores = lib.matmul(left, right)
        scores = scores.toarray() if scipy.sparse.issparse(scores) else scores
        for options in ({"top_k": 3, "allow": allow}, {"threshold": 5, "allow": allow}):
            found = lib.matmul(left, right, **options)
            assert_selects(found, scores, scores, candidates(scores, options), options)
    assert bits(lib.prepare(stored, top_k=3, allow=allow)(a)[0]) == bits(lib.topk(a, b, 3, allow=allow)[0])


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"top_k": 1, "allow": [True, False]}, "2 values; give 3"),
        ({"top_k": 1, "allow": [0, 2, 1]}, "not a list of columns"),
        ({"top_k": 1, "allow": np.ones((3, 3), bool)}, r"shape \(3, 3\), and the product has \(2, 3\)"),
        ({"top_k": 1, "exclude": scipy.sparse.eye_array(3)}, r"shape \(3, 3\), and the product has \(2, 3\)"),
        ({"top_k": 1, "pairs": "upper"}, "against itself, and the product is 2 x 3"),
        ({"allow": [True] * 3}, "'allow' needs top_k or threshold"),
        ({"sparse_result": True}, "needs top_k or threshold"),
        ({"threshold": math.nan}, "NaN"),
        ({"metric": "manhattan"}, "'dot', 'cosine' or 'euclidean'"),
        ({"metric": "cosine", "out_dtype": "int32"}, "gives floats"),
        ({"metric": "euclidean", "a_zero_point": 1}, "no zero points"),
        ({"metric": "euclidean", "a": scipy.sparse.eye_array(2, 4)}, "two dense operands"),
        ({"threshold": 0, "a": np.ones((5, 2, 4))}, "is a stack"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_does_not_fit_is_refused_with_the_cause(tm, lib, options, text):
    options = {"a": np.ones((2, 4), np.int8), "b": np.ones((4, 3), np.int8)} | options
    for client in (lib, tm):
        with pytest.raises(tilemul.InvalidRequestError, match=text):
            client.matmul(**options)


@pytest.mark.parametrize("client", ["lib", "tm"])
def test_an_array_option_may_be_stored_or_be_one_row_or_column(request, client):
    client, a, b = request.getfixturevalue(client), np.ones((2, 1)), np.ones((1, 3))
    bias = client.put([[1, 2, 3]], "selection-bias")
    for given_bias in (bias, "selection-bias", [[1, 2, 3]], [[1], [2], [3]], np.array([[1, 2, 3]])):
        assert client.matmul(a, b, bias=given_bias, scale=np.full((1, 3), 2)).tolist() == [[3, 4, 5]] * 2
    masks = {
        "allow": client.put([False, True, True]),
        "exclude": client.put(scipy.sparse.eye_array(2, 3, k=2)),
    }
    assert client.topk(a, b, 2, bias=bias, **masks)[1].tolist() == [[1, -1], [2, 1]]
    client.put([[3, 2, 1]], "selection-bias")
    assert client.matmul(a, b, bias="selection-bias")[0].tolist() == [4, 3, 2]
    with pytest.raises(tilemul.NotFoundError, match="nowhere"):
        client.matmul(a, b, bias="nowhere")

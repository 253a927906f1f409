"""A GPU gives the CPU's bits."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import example, given, settings, strategies as st

import tilemul
from tests.gpu.device import IS_THOROUGH
from tests.gpu.products import assert_same_bits, normal, pieces_of
from tests.library.test_metrics import of_all_sizes
from tests.library.test_selection import requests
from tests.workers.test_scan import KINDS, axes_of, tight_lines, vectors
from tilemul_workers._cuda import searches
from tilemul_workers._operands.operand import Operand, Segments
from tilemul_workers._product.validate import validate

PIECE_BYTES = st.sampled_from([1 << 14, 1 << 18, 1 << 23])
STORED = st.sampled_from(["b", "a", "ab", ""])
FLOATS = ["float32", "float64", "float16", "bfloat16"]


def examples(quick, all):
    return settings(max_examples=all if IS_THOROUGH else quick)


@pytest.fixture
def searched_again(monkeypatch):
    """The rows for which the scan's lists overflowed."""
    rows, plainly = [], searches.search_plainly
    monkeypatch.setattr(searches, "search_plainly", lambda *given: rows.extend(given[2]) or plainly(*given))
    return rows


@examples(8, 150)
@given(
    seed=st.integers(0, 999),
    shape=st.tuples(*map(st.sampled_from, ([1, 5, 17, 130], [1, 15, 17, 257, 530], [1, 7, 129, 300]))),
    types=st.tuples(st.sampled_from(FLOATS), st.sampled_from([*FLOATS, "int8", "uint8"])),
    kinds=st.tuples(KINDS, KINDS),
    steps=st.sets(st.sampled_from(["scale", "bias", "clamp"])),
    options=st.fixed_dictionaries(
        {},
        optional={
            "metric": st.sampled_from(["cosine", "euclidean"]),
            "out_dtype": st.sampled_from(FLOATS),
            "channel_axis": st.just(0),
        },
    ),
    stored=STORED,
    piece_bytes=PIECE_BYTES,
)
def test_float_products(shared_lib, seed, shape, types, kinds, steps, options, stored, piece_bytes):
    random, (m, k, n) = np.random.default_rng(seed), shape
    with np.errstate(all="ignore"):
        a, b = (
            vectors(kinds[0], random, m, k).astype(types[0]),
            vectors(kinds[1], random, n, k).astype(types[1]),
        )
    if b.dtype.kind in "iu":
        b = random.integers(0, 256, (n, k)).astype(b.dtype)
        options = options | ({} if "metric" in options else {"b_zero_point": random.integers(0, 99, n)})
    scale, bias = random.standard_normal((2, m if "channel_axis" in options else n))
    options = options | {name: {"scale": scale, "bias": bias, "clamp": (-1, 9)}[name] for name in steps}
    with pieces_of(shared_lib, piece_bytes):
        assert_same_bits(shared_lib, a, b.T, stored, **options)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("rows", [2, 20])
def test_subnormal_terms_and_sums_are_kept(shared_lib, dtype, rows):
    a, b = (
        normal(rows, 300, dtype=dtype) * (64 * np.finfo(dtype).smallest_subnormal),
        normal(300, 9, dtype=dtype),
    )
    assert_same_bits(shared_lib, a, b)
    assert 0 < np.abs(shared_lib.matmul(a, b, kernel="cuda")).max() < np.finfo(dtype).smallest_normal


@examples(6, 150)
@given(
    seed=st.integers(0, 999),
    shape=st.tuples(*map(st.sampled_from, ([1, 17, 33, 140], [1, 63, 65, 200], [1, 17, 260, 800]))),
    types=st.tuples(*[st.sampled_from(["int8", "uint8", "int8", "bool", "int16", "int32"])] * 2),
    has_zero_points=st.booleans(),
    options=st.sampled_from(
        [
            {},
            {"out_dtype": "uint32"},
            {"out_dtype": "int64", "clamp": (-5, None), "bias": 7},
            {"out_dtype": "uint8", "scale": 0.003, "out_zero_point": 9},
            {"out_dtype": "int16", "multiplier": 1_234_567_890, "exponent": -3},
            {"out_dtype": "bfloat16", "scale": 0.1},
            {"top_k": 3, "largest": False},
            {"threshold": 20_000},
        ]
    ),
    stored=STORED,
    piece_bytes=PIECE_BYTES,
)
def test_integer_products(shared_lib, seed, shape, types, has_zero_points, options, stored, piece_bytes):
    random, (m, k, n) = np.random.default_rng(seed), shape
    a, b = (
        random.integers(-2000, 2000, size).astype(x) for size, x in zip([(m, k), (k, n)], types, strict=True)
    )
    if has_zero_points:
        options = options | {
            "a_zero_point": random.integers(0, 2, m),
            "b_zero_point": random.integers(0, 2, n),
        }
    with pieces_of(shared_lib, piece_bytes):
        assert_same_bits(shared_lib, a, b, stored, **options)


@examples(5, 120)
@given(request=requests(["cuda"]), piece_bytes=PIECE_BYTES)
def test_selections(shared_lib, request, piece_bytes):
    a, b, options, quantile, stored = request
    options = {name: value for name, value in options.items() if name != "kernel"}
    if quantile is not None:
        scores = shared_lib.matmul(a, b, **{x: options[x] for x in options.keys() & {"metric", "bias"}})
        finite = np.sort(scores[np.isfinite(scores)])
        options["threshold"] = finite[int(quantile * (len(finite) - 1))].item() if len(finite) else 0
    with pieces_of(shared_lib, piece_bytes):
        assert_same_bits(shared_lib, a, b, stored, **options)


@examples(6, 120)
@given(
    seed=st.integers(0, 999),
    rows=st.sampled_from([1, 3, 20, 35]),
    depth=st.sampled_from([32, 33, 70, 270]),
    types=st.sampled_from([(x, x) for x in FLOATS] + [("float64", "float32"), ("float32", "float16")]),
    kinds=st.tuples(KINDS, KINDS),
    offset=st.sampled_from([0, 0, 1e4]),
    options=st.fixed_dictionaries(
        {"metric": st.sampled_from(["dot", "cosine", "euclidean"]), "largest": st.booleans()},
        optional={"scale": st.just(0.3), "bias": st.sampled_from([-2, 1e6]), "clamp": st.just((-3, 0.4))},
    ),
    k=st.sampled_from([None, 1, 4]),
)
def test_the_scans_bound_loses_nothing(shared_lib, seed, rows, depth, types, kinds, offset, options, k):
    random = np.random.default_rng(seed)
    with np.errstate(all="ignore"):
        a = (offset + vectors(kinds[0], random, rows, depth)).astype(types[0])
        b = (offset + vectors(kinds[1], random, 2300, depth)).astype(types[1]).T
    if k is None:
        kth = shared_lib.topk(a, b, 3, out_dtype="float64" if "float64" in types else "float32", **options)[
            0
        ][0, -1]
        options = options | {"threshold": float(kth) if np.isfinite(kth) else 0}
    assert shared_lib.explain(a, shared_lib.put(b.T).T, kernel="cuda", top_k=k, **options).kernel.endswith(
        "scan"
    )
    assert_same_bits(shared_lib, a, b, top_k=k, **options)


@examples(6, 120)
@given(
    seed=st.integers(0, 999),
    dtype=st.sampled_from(["float32", "float32", "float64"]),
    has_exact_copy=st.booleans(),
    kind=st.sampled_from(
        ["along the query", "exact multiples", "rounded against the query", "along the query's rounding"]
    ),
    metric=st.sampled_from(["dot", "cosine", "euclidean"]),
    exponents=st.tuples(*[st.sampled_from([0, 0, 0, -70, -20, 12])] * 2),
    largest=st.booleans(),
)
@example(0, "float32", False, "rounded against the query", "dot", (0, 0), True)
@example(0, "float32", False, "along the query's rounding", "dot", (0, 0), True)
def test_no_score_beats_its_bound(shared_lib, seed, dtype, has_exact_copy, kind, metric, exponents, largest):
    """Each row's bias makes one column's score exactly the threshold, which a short bound would lose."""
    random = np.random.default_rng(seed)
    query = random.standard_normal(128)
    query = np.where(np.arange(128) % 4, 0, 127.1 * np.sign(query)) if has_exact_copy else query
    lines = tight_lines(kind, random, query, axes_of("first", 128), 512)
    a, b = (
        np.tile(query * 2.0 ** exponents[0], (16, 1)).astype(dtype),
        (lines * 2.0 ** exponents[1]).astype(dtype).T,
    )
    bias = -np.nan_to_num(tilemul.matmul(a[0], b, metric=metric)[random.integers(0, 512, 16)])
    options = {"metric": metric, "largest": largest, "threshold": 0, "bias": bias, "channel_axis": 0}
    assert shared_lib.explain(a, shared_lib.put(b.T).T, kernel="cuda", **options).kernel.endswith("scan")
    assert_same_bits(shared_lib, a, b, **options)


@pytest.mark.parametrize("metric", ["dot", "cosine", "euclidean"])
@pytest.mark.parametrize("rows", [2, 140])
def test_the_scan_rescores_few_columns_and_masks_act_inside_it(
    shared_lib, monkeypatch, searched_again, metric, rows
):
    monkeypatch.setattr(searches, "_LEAST_CAPACITY", 1100)  # a little over the first chunk
    offset, allow = np.float32(1e3 * (metric == "euclidean")), np.arange(9000) % 4 > 0
    exclude = scipy.sparse.random_array((rows, 9000), density=0.1, rng=0)
    with pieces_of(shared_lib, 1 << 14 if rows == 2 else 1 << 20):
        a, b = offset + normal(rows, 40), offset + normal(40, 9000)
        assert_same_bits(shared_lib, a, b, top_k=3, metric=metric, allow=allow, exclude=exclude)
        by_row = np.arange(rows * 9000).reshape(rows, 9000) % 7 > 0
        assert_same_bits(shared_lib, a, b, top_k=3, metric=metric, allow=by_row)
    assert searched_again == []


@pytest.mark.parametrize("options", [{"top_k": 3}, {"threshold": 14.0}], ids=str)
def test_a_list_that_overflows_loses_no_candidate(shared_lib, searched_again, options):
    queries, corpus = normal(30, 32), normal(6000, 32)
    queries[:, 0], corpus[:, 0] = 0, np.linspace(1, 90, 6000)
    queries[[1, 3, 29]] = np.eye(32)[0]  # for these, each column beats all those before it
    with pieces_of(shared_lib, 1 << 20):
        assert_same_bits(shared_lib, queries, corpus.T, **options)
    assert searched_again == [1, 2, 3, 29]


@pytest.mark.parametrize("k", [5, 300, 1024])
def test_ties_go_to_the_lower_index_across_the_blocks_that_share_a_row(shared_lib, k):
    b = np.random.default_rng(k).integers(-3, 4, (2, 13_000)).astype(np.float32)
    b[0, ::7] = np.nan
    assert_same_bits(shared_lib, np.float32([[1, -0.0], [0, 0]]), b, "", top_k=k)
    assert_same_bits(shared_lib, np.float32([[1]]), np.arange(5000, dtype=np.float32)[None], "", top_k=k)


def test_a_scan_keeps_many(shared_lib, searched_again):
    assert_same_bits(shared_lib, normal(2, 32), normal(32, 160_000), top_k=300)
    assert searched_again == []


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("options", [{}, {"top_k": 2}], ids=str)
def test_a_depth_that_is_split(shared_lib, dtype, options):
    assert_same_bits(
        shared_lib, (9 * normal(3, 66_000)).astype(dtype), (9 * normal(66_000, 5)).astype(dtype), **options
    )


@pytest.mark.parametrize("options", [{}, {"top_k": 2, "metric": "euclidean"}], ids=str)
def test_segments_of_any_length(shared_lib, options):
    library, queries = shared_lib._library, normal(3, 33)
    parts = [normal(lines, 33) for lines in (700, 1, 259, 300)]
    segments = Segments([Operand(part, f"segment {len(part)}") for part in parts])
    found, expected = (
        library.scheduler.multiply(
            validate(Operand(queries), segments, {"transpose_b": True, "kernel": kernel, **options}, 1 << 30)
        )
        for kernel in ("cuda", "portable")
    )
    assert {name: x.tobytes() for name, x in found.items()} == {
        name: x.tobytes() for name, x in expected.items()
    }


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_extreme_lines_and_duplicates(shared_lib, metric, dtype):
    corpus = of_all_sizes(1600, 40, dtype)
    queries = np.vstack([corpus[:12], -corpus[:2], of_all_sizes(6, 40, dtype, 1)])
    for rows in (queries[:4], queries):
        assert_same_bits(shared_lib, rows, corpus[:70].T, metric=metric)
    for options in ({"top_k": 3}, {"top_k": 3, "largest": metric != "cosine"}, {"threshold": 1}):
        assert_same_bits(shared_lib, queries, corpus.T, metric=metric, **options)

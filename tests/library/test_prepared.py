"""A product that comes again finds its plan prepared. Nothing but its time may show that."""

import asyncio
import itertools
import pickle
import sys
import weakref

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings, strategies as st

import tilemul
from tilemul_workers._engine.native import FEATURES, families
from tilemul_workers._running import prepared

RANDOM = np.random.default_rng(0)
BYTES = RANDOM.integers(-99, 99, (40, 40), np.int8)
FLOAT_OPTIONS = [
    {},
    {"bias": 1},
    {"bias": np.arange(40)},
    {"clamp": (0, 50)},
    {"top_k": 3},
    {"b_zero_point": 2},
]


def same(tm, a, b, **options):
    """On the workers, every product is planned anew."""
    ours, theirs = (tm.matmul(a, b, placement=placement, **options) for placement in ("auto", "workers"))
    np.testing.assert_array_equal(np.asarray(ours), np.asarray(theirs), strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "uint8", "int8"])
def test_products_that_differ_in_any_way_take_turns_and_keep_their_own_results(tm, dtype):
    stored = tm.put(BYTES)
    for _, options, shape in itertools.product(range(3), FLOAT_OPTIONS, [(40,), (1, 40), (40, 40)]):
        x = RANDOM.integers(0, 99, shape).astype(dtype)
        same(tm, x, stored, **options)
        same(tm, x.T.copy().T, stored.T, **options)
    for _, shape in itertools.product(range(3), [(40,), (40, 1), (40, 40)]):
        same(tm, stored, RANDOM.integers(0, 99, shape).astype(dtype))


def test_wide_integers_get_the_kernel_that_their_values_need(tm):
    stored = tm.put(BYTES.astype(np.int64))
    for top in (5, 5, 5, 5, 2**50):
        x = np.full((1, 40), top + 1)
        assert (x @ stored).tolist() == (x @ BYTES).tolist()


def test_an_overflow_is_found_by_a_prepared_product_too(tm):
    stored, bias = tm.put(np.full((4, 4), 127, np.int8)), 2**31 - 1000
    for _ in range(3):
        assert tm.matmul(np.ones(4, np.uint8), stored, bias=bias).tolist() == [bias + 508] * 4
    with pytest.raises(tilemul.ResultOverflowError):
        tm.matmul(np.full(4, 2, np.uint8), stored, bias=bias)


def test_a_prepared_product_counts_its_hit_and_ends_with_the_cached_shard(tm):
    weights, x = np.full((30, 31), 7.0), np.ones(30)
    stored = tm.put(weights)
    for _ in range(2):
        tm.clear_cache()
        before = tm.cache()
        assert [(x @ stored).tolist() for _ in range(5)] == [[210] * 31] * 5
        assert (tm.cache().misses - before.misses, tm.cache().hits - before.hits) == (1, 4)


def counters(lib):
    return lib._library.scheduler.counters


def test_it_leaves_with_its_shard_and_keeps_no_operand_alive(lib):
    kept, w = lib._library.scheduler.prepared, lib.put(np.ones((8, 8)))
    x, y, bias = np.ones((2, 8)), np.ones((8, 3)), np.ones(8)
    lib.matmul(x, w, bias=bias), lib.matmul(x, y)
    watched = [weakref.ref(array) for array in (x, y, bias)]
    del x, y, bias
    assert (len(kept), [reference() for reference in watched]) == (2, [None] * 3)
    w.delete()
    assert (lib.cache().entries, len(kept)) == (0, 1)


def test_the_cache_is_bounded_by_bytes(lib, monkeypatch):
    monkeypatch.setattr(prepared, "_CACHE_BYTES", 50_000)
    for value in range(40):
        assert (np.ones(4) @ lib.put(np.full((4, 4), value), str(value))).tolist() == [4 * value] * 4
    assert 5 < len(lib._library.scheduler.prepared) < 15


def python_calls(work):
    """The files of the Python functions that it calls."""
    files = []
    sys.setprofile(lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename))
    try:
        work()
    finally:
        sys.setprofile(None)
    return files


@pytest.mark.parametrize(
    ("matrices", "shape", "options", "most_calls"),
    [
        (1, (1, 40), {}, 70),
        (1, (1, 40), {"bias": np.ones(40, np.float32)}, 75),
        (1, (3, 4, 40), {"bias": np.ones(40), "clamp": (0, 6)}, 110),
        (500, (1, 40), {}, 70),
    ],
)
def test_a_repeated_product_takes_few_calls_and_never_meets_the_planner(
    lib, matrices, shape, options, most_calls
):
    stored = [lib.put(RANDOM.standard_normal((40, 40), np.float32)) for _ in range(matrices)]

    def multiply_all():
        x = RANDOM.standard_normal(shape, np.float32)
        for w in stored:
            lib.matmul(x, w, **options)

    assert any(file.endswith("planner.py") for file in python_calls(multiply_all))
    again = python_calls(multiply_all)
    assert not any(file.endswith("planner.py") for file in again)
    assert len(again) <= most_calls * matrices


def test_any_number_of_rows_is_served_by_a_plan_for_each_doubling(lib):
    w, x = lib.put(BYTES.astype(np.float32)), RANDOM.integers(-9, 9, (300, 40))
    for rows in RANDOM.permutation(300) + 1:
        assert (x[:rows].astype(np.float32) @ w == x[:rows] @ BYTES).all()
    assert counters(lib)["plans"] == 10


@pytest.fixture(params=["lib", "tm"])
def either(request):
    return request.getfixturevalue(request.param)


def test_a_bias_or_mask_that_changes_in_place_is_never_stale(either):
    w, x = either.put(np.eye(40, dtype=np.float32)), np.arange(40, dtype=np.float32)[None]
    bias, allow = np.zeros(40, np.float32), np.ones(40, bool)
    exclude = scipy.sparse.csr_array(([1], [0], [0, 1]), (1, 40))
    for turn in range(5):
        bias[:], allow[39 - turn], exclude.indices[0] = turn, False, 39 - turn % 2
        assert (
            either.matmul(x, w, bias=bias, clamp=(turn + 9, None)).tolist()
            == (x + turn).clip(turn + 9).tolist()
        )
        assert either.topk(x, w, 1, allow=allow)[1].item() == 38 - turn
        assert either.topk(x, w, 1, exclude=exclude)[1].item() == 38 + turn % 2
        assert either.matmul(x, w, threshold=35 + turn).nnz == 5 - turn


@pytest.mark.parametrize("columns", [5, 9000])
def test_a_mask_that_allows_nothing_stays_prepared_too(lib, columns):
    w, nothing = lib.put(np.ones((40, columns))), np.zeros(columns, bool)
    for _ in range(3):
        assert lib.topk(np.ones(40), w, 2, allow=nothing)[1].tolist() == [-1, -1]
    assert counters(lib)["replays"] == 2


def test_values_that_need_another_kernel_get_one(lib):
    """Each call has the signature of the one before, whose plan would be wrong for it."""
    corpus = RANDOM.standard_normal((64, 4096), np.float32)
    w, x = lib.put(corpus), RANDOM.standard_normal((1, 64), np.float32)
    for scale in (2, -2):
        assert lib.topk(x, w, 1, scale=scale)[1].item() == (x @ corpus * scale).argmax()
    shorts = lib.put(BYTES.astype(np.int16) * 9)
    for zero in (None, 3, 4):
        found = lib.matmul(np.ones(40, np.int16), shorts, b_zero_point=zero)
        assert found.tolist() == (BYTES.astype(int) * 9 - (zero or 0)).sum(0).tolist()


@settings(max_examples=40)
@given(data=st.data(), dtype=st.sampled_from(["float32", "float64", "float16", "int8", "uint8", "int32"]))
def test_stacks_of_any_sizes_in_turn_have_the_bits_of_planned_products(tm, data, dtype):
    """Sizes that share a plan, with nothing stored, against the same products in packed tiles."""
    choices = [{}, {"bias": 1}, {"top_k": 2}, {"metric": "cosine"}, {"metric": "euclidean", "top_k": 1}]
    options = data.draw(
        st.sampled_from(choices + [{"a_zero_point": 1, "b_zero_point": 2}] * ("int" in dtype))
    )
    options = options | {"out_dtype": "float32"} if dtype == "float16" else options
    tops = data.draw(st.tuples(*map(st.sampled_from, [(1, 4), (1, 8, 64), (4, 64, 512, 2048), (2, 32, 512)])))
    for order in "CFC":
        items, rows, depth, columns = (data.draw(st.integers(top // 2 + 1, top)) for top in tops)
        a, b = (
            (RANDOM.random(x) * 99).astype(dtype, order)
            for x in [(items, rows, depth), (items, depth, columns)]
        )
        expected = [tm.matmul(*pair, placement="workers", **options) for pair in zip(a, b, strict=True)]
        np.testing.assert_array_equal(np.asarray(tm.matmul(a, b, **options)), np.stack(expected, -3))


def test_prepare_gives_the_bits_of_matmul_for_any_rows_and_keeps_its_own_copies(either):
    weights, bias = RANDOM.standard_normal((30, 40), np.float32), RANDOM.standard_normal(30)
    stored = either.put(weights, "prepared-weights")
    layers = [either.prepare(w, bias=bias, clamp=[0, None]) for w in (stored.T, weights.T)]
    layers.append(
        either.prepare("prepared-weights", transpose_b=True, bias=either.put(bias), clamp=(0, None))
    )
    inputs = [RANDOM.random(shape).astype(t) for shape in [40, (3, 40), (2, 5, 40)] for t in "fd"]
    expected = [either.matmul(x, stored.T, bias=bias, clamp=(0, None)) for x in inputs]
    weights[:], bias[:] = 0, 0
    either.put(weights, "prepared-weights")
    for layer in [*layers, pickle.loads(pickle.dumps(layers[0]))]:
        for x, y in zip(inputs, expected, strict=True):
            np.testing.assert_array_equal(layer(x), y, strict=True)
        np.testing.assert_array_equal(layer(either.put(inputs[2].T).T), expected[2], strict=True)


def test_prepare_takes_options_that_fix_the_rows_or_the_type(either):
    w, x = either.put(BYTES), np.ones((3, 40), np.uint8)
    for options in (
        {"bias": [1, 2, 3], "channel_axis": 0},
        {"a_zero_point": [1, 0, 200]},
        {"top_k": 2, "exclude": [[0], [1], [2]]},
        {"scale": 0.5, "out_dtype": "int8"},
    ):
        np.testing.assert_array_equal(either.prepare(w, **options)(x), either.matmul(x, w, **options))
    for x, b, options in (
        (np.ones((2, 40), np.int8), np.ones((40, 3)), {"a_zero_point": -3}),
        (np.eye(5), np.arange(5.0), {"top_k": 2, "allow": [1, 1, 1, 0, 0]}),
    ):
        np.testing.assert_array_equal(either.prepare(b, **options)(x), either.matmul(x, b, **options))
    eye = scipy.sparse.eye_array(3, format="csr")
    assert either.prepare(eye, sparse_result=True)(eye).nnz == 3
    assert either.prepare(w, bias=0.5)(np.zeros(40)).tolist() == [0.5] * 40


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"bias": [1, 2]}, "has 2 values"), ({"bais": 1}, "did you mean"), ({"clamp": (2, 1)}, "low bound")],
)
def test_prepare_checks_its_options_at_once(either, options, cause):
    with pytest.raises(tilemul.InvalidRequestError, match=cause):
        either.prepare(np.ones((4, 4)), **options)


def test_an_arrays_shards_leave_with_its_prepared_product(lib):
    layer = lib.prepare(np.ones((4, 4)))
    assert (layer(np.ones(4)).tolist(), lib.cache().entries) == ([4] * 4, 1)
    del layer
    assert lib.cache().entries == 0


def test_the_two_arrays_of_out_may_not_overlap(either):
    with pytest.raises(tilemul.InvalidRequestError, match="overlap"):
        either.topk(np.eye(2, dtype=int), np.eye(2, dtype=int), 1, out=(np.empty((2, 1), int),) * 2)


def test_the_async_client_prepares_too(server):
    async def run():
        async with tilemul.AsyncClient(server.url) as client:
            layer, out = await client.prepare(await client.put(np.eye(2)), bias=1), np.zeros(2)
            return (await layer([1.0, 2.0])).tolist(), await layer([3.0, 4.0], out=out) is out, out.tolist()

    assert asyncio.run(run()) == ([2, 3], True, [4, 5])


def test_out_takes_any_array_of_the_results_shape_and_type(either, tmp_path):
    weights, x = BYTES.astype(np.float32), RANDOM.integers(-9, 9, (2, 20, 40)).astype(np.float32)
    w, expected = either.put(weights), x @ weights
    mapped = np.lib.format.open_memmap(tmp_path / "y.npy", "w+", np.float32, x.shape)
    for out in (np.empty_like(x), np.empty_like(x, order="F"), np.empty((2, 40, 40), "f")[:, ::2], mapped):
        assert either.matmul(x, w, out=out) is out
        assert (out == expected).all()
    pair = np.empty((2, 20, 3), np.float32), np.empty((2, 20, 3), np.int64)
    assert either.topk(x, w, 3, out=pair) is pair
    np.testing.assert_array_equal(pair, either.topk(x, w, 3))
    assert either.prepare(w)(x, out=x) is x
    assert (x == expected).all()


@pytest.mark.parametrize(
    ("out", "options", "cause"),
    [
        (np.empty((2, 3)), {}, r"shape \(2, 3\), and the result is float64 of shape \(2, 2\)"),
        (np.empty((2, 2), "f"), {}, "out_dtype"),
        (np.broadcast_to(0.0, (2, 2)), {}, "read-only"),
        (np.empty((2, 1)), {"top_k": 1}, "a pair"),
        (np.empty((2, 2)), {"threshold": 0}, "sparse"),
        (np.empty((2, 2)), {"store_as": "y"}, "not both"),
    ],
)
def test_an_array_that_does_not_fit_is_refused_as_out(either, out, options, cause):
    with pytest.raises(tilemul.InvalidRequestError, match=cause):
        either.matmul(np.eye(2), np.eye(2), out=out, **options)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "uint8", "bool"])
@pytest.mark.parametrize(
    "options",
    [*FLOAT_OPTIONS[:5], {"transpose_a": True, "transpose_b": True}, {"metric": "euclidean"}],
    ids=str,
)
def test_a_product_with_nothing_stored_is_prepared_for_new_values_on_both_sides(dtype, options):
    with tilemul.embedded() as lib:
        for shape, order in itertools.product([(40,), (40, 40)], "CCCF"):
            a, b = (RANDOM.integers(-2, 99, size).astype(dtype, order) for size in (shape, (40, 40)))
            with tilemul.embedded() as fresh:
                expected = fresh.matmul(a, b, **options)
            np.testing.assert_array_equal(lib.matmul(a, b, **options), expected, strict=True)
        assert counters(lib)["replays"] == 6


@pytest.mark.parametrize(
    ("dtype", "options"),
    [("int64", {}), ("float32", {"metric": "cosine"}), ("float32", {"cache_b": "always"})],
)
def test_what_depends_on_the_second_sides_values_is_found_anew(dtype, options):
    with tilemul.embedded() as lib, tilemul.embedded() as fresh:
        for top in (5, 6, 7, 8, 2**50):
            a, b = np.ones((2, 40), np.int8), (np.eye(40) + top).astype(dtype)
            result = lib.matmul(a, b, **options)
        np.testing.assert_array_equal(result, fresh.matmul(a, b, **options))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("kernel", families(FEATURES - {"numpy"}))
def test_a_few_rows_against_an_unstored_matrix_of_any_layout_have_the_stored_ones_bits(lib, dtype, kernel):
    weights = RANDOM.standard_normal((603, 211)).astype(dtype)
    stored, unaligned = (
        lib.put(weights),
        np.ndarray(weights.shape, dtype, np.empty(weights.nbytes + 1, "u1"), 1),
    )
    unaligned[...] = weights
    for rows, b in itertools.product(
        [1, 3, 17], [weights, weights.T.copy().T, weights.repeat(2, 1)[:, ::2], unaligned]
    ):
        x = RANDOM.standard_normal((603, rows)).astype(dtype).T
        assert lib.matmul(x, b, kernel=kernel).tobytes() == (x @ stored).tobytes()
        assert lib.matmul(b.T, x.T, kernel=kernel).T.tobytes() == (x @ stored).tobytes()

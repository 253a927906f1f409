import asyncio
import inspect
import logging

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import scipy.sparse
from numpy.testing import assert_array_equal

import tilemul


def test_a_product_against_a_stored_matrix_is_one_request_on_a_kept_connection(relayed, relay, whole_numbers):
    x, weights = whole_numbers(8, 40), whole_numbers(40, 24)
    w = relayed.put(weights)
    relay.seen.clear()
    for _ in range(3):
        y = relayed.matmul(x, w)
    assert_array_equal(y, x @ weights, strict=True)
    assert [seen.target for seen in relay.seen] == ["/v1/matmul"] * 3
    assert len({seen.client_port for seen in relay.seen}) == 1


def test_results_are_plain_writable_arrays_of_their_own(relayed, whole_numbers):
    a, b = whole_numbers(700, 3), whole_numbers(3, 900)
    first, second = relayed.matmul(a, b), relayed.matmul(a, b)
    assert type(first) is np.ndarray
    assert first.flags.aligned
    first += 1
    assert_array_equal(second, a @ b)


@pytest.mark.parametrize(
    ("left", "right"),
    [((5,), (5,)), ((5,), (5, 3)), ((2, 1, 4, 5), (3, 5, 2)), ((0, 5), (5, 3)), ((2, 0), (0, 3))],
)
def test_shapes_follow_numpy(tm, whole_numbers, left, right):
    a, b = whole_numbers(*left), whole_numbers(*right)
    result = tm.matmul(a, b)
    assert type(result) is type(a @ b)
    assert_array_equal(result, a @ b, strict=True)


def test_strides_and_byte_order_do_not_matter(tm, whole_numbers):
    a, b = whole_numbers(1200, 900)[::-2, ::3], np.asfortranarray(whole_numbers(300, 1000), ">f4")
    assert_array_equal(tm.matmul(a, b), a @ b)


def test_options_reach_the_server(relayed, whole_numbers):
    a, b, bias = whole_numbers(6, 4), whole_numbers(5, 6), whole_numbers(5)
    result = relayed.matmul(
        a, b, transpose_a=True, transpose_b=True, bias=bias, clamp=(0, None), out_dtype=float
    )
    assert_array_equal(result, np.maximum(a.T @ b.T + bias, 0).astype(np.float64), strict=True)


def test_bfloat16_comes_back_as_bfloat16(tm, whole_numbers):
    a = whole_numbers(3, 2, dtype=ml_dtypes.bfloat16)
    result = tm.matmul(a, a.T)
    assert result.dtype == ml_dtypes.bfloat16
    assert_array_equal(result.astype(float), a.astype(float) @ a.T.astype(float))


def test_a_list_takes_numpys_type_unless_one_is_named(tm):
    assert_array_equal(tm.matmul([[1, 2]], [[3], [4]]), np.array([[11]]), strict=True)
    narrow = tm.matmul([[1, 2.0]], [[3], [4]], a_dtype="int8", b_dtype="uint8")
    assert_array_equal(narrow, np.array([[11]], np.int32), strict=True)
    assert tm.matmul([[2**60 + 1, 1.0]], [[1], [0]], a_dtype="int64").item() == 2**60 + 1
    with pytest.raises(tilemul.InvalidRequestError, match="300"):
        tm.matmul([[300]], [[1]], a_dtype="int8")


def test_an_array_on_both_sides_is_sent_once(relayed, relay, whole_numbers):
    x = whole_numbers(100, 100)
    for a, b in [(x.T, x), (x, x.T), (x, x)]:
        assert_array_equal(relayed.matmul(a, b), a @ b)
        assert x.nbytes < relay.seen[-1].nbytes < 1.1 * x.nbytes


def test_topk_gives_values_and_columns(relayed):
    values, indices = relayed.topk([[1.0]], [[-7.0, -2.0, -5.0]], 2)
    assert (values.tolist(), indices.tolist()) == ([[-2, -5]], [[1, 2]])
    assert relayed.topk([[1.0]], [[-7.0, -2.0, -5.0]], 1, largest=False)[1].tolist() == [[0]]


def test_store_as_chains_products_on_the_server(relayed, whole_numbers):
    a = whole_numbers(6, 6)
    square = relayed.matmul(a, a, store_as="sdk-square")
    assert (square.name, square.shape) == ("sdk-square", (6, 6))
    assert_array_equal(relayed.matmul("sdk-square", square.T), a @ a @ (a @ a).T)


def test_files_are_operands_and_leave_nothing_stored(relayed, tmp_path, caplog):
    (tmp_path / "a.csv").write_text("left,right\n1,2\n")
    np.save(tmp_path / "b.npy", np.array([[3], [4]], np.float32))
    before = len(relayed.matrices())
    with caplog.at_level(logging.WARNING, "tilemul"):
        result = relayed.matmul(tmp_path / "a.csv", tmp_path / "b.npy")
    assert_array_equal(result, np.array([[11]], np.float32), strict=True)
    assert "line 1" in caplog.text
    assert len(relayed.matrices()) == before


def test_out_writes_the_format_that_the_name_says(relayed, whole_numbers, tmp_path):
    a = whole_numbers(4, 4)
    assert relayed.matmul(a, a, out=str(tmp_path / "c.npy")) == tmp_path / "c.npy"
    assert_array_equal(np.load(tmp_path / "c.npy"), a @ a)
    relayed.matmul(a, a, out=tmp_path / "c.safetensors")
    assert_array_equal(safetensors.numpy.load_file(tmp_path / "c.safetensors")["result"], a @ a)


def test_a_failure_leaves_the_old_file_and_no_other(relayed, whole_numbers, tmp_path):
    out = tmp_path / "c.npy"
    out.write_bytes(b"old")
    with pytest.raises(tilemul.Error, match="safetensors"):
        relayed.matmul(whole_numbers(2, 2), whole_numbers(2, 2), top_k=1, out=out)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_pack_and_unpack(relayed, whole_numbers):
    x = whole_numbers(5, 7)
    padded = np.pad(x, [(0, 1), (0, 2)], constant_values=-1)
    tiles = relayed.pack(x, (2, 3), transpose_inner=True, pad=-1)
    assert_array_equal(tiles, padded.reshape(3, 2, 3, 3).transpose(0, 2, 3, 1), strict=True)
    assert_array_equal(relayed.unpack(tiles, x.shape, transpose_inner=True), x)
    assert_array_equal(relayed.pack(relayed.put(x.T).T, (2, 3), transpose_inner=True, pad=-1), tiles)
    assert_array_equal(relayed.unpack(relayed.put(tiles).T, x.shape), x)


def test_cache_and_cluster(relayed, whole_numbers):
    x, w = whole_numbers(2, 64), relayed.put(whole_numbers(64, 512))
    relayed.matmul(x, w)
    hits = relayed.cache().hits
    relayed.matmul(x, w)
    assert relayed.cache().hits > hits
    relayed.clear_cache()
    assert relayed.explain(x, w).b.shards_ready == 0
    assert all(worker.pid and worker.kernels for worker in relayed.cluster().workers)


ONES = np.ones((2, 3))
SPARSE = scipy.sparse.eye_array(3, format="csr")


@pytest.mark.parametrize(
    ("a", "b", "options", "kind", "words"),
    [
        (ONES, ONES, {}, tilemul.InvalidRequestError, "3"),
        (ONES, "no-such-name", {}, tilemul.NotFoundError, "no-such-name"),
        (ONES, ONES.T, {"bais": 1}, tilemul.InvalidRequestError, "did you mean 'bias'"),
        (ONES * 1j, ONES.T, {}, tilemul.InvalidRequestError, "complex"),
        ([[1, 2], [3]], ONES, {}, tilemul.InvalidRequestError, "a is not an array of numbers"),
        (ONES, None, {}, tilemul.InvalidRequestError, "b is not an array of numbers"),
        (np.ma.masked_equal(ONES, 1), ONES.T, {}, tilemul.InvalidRequestError, "masked"),
        (SPARSE, SPARSE.T, {"metric": "euclidean"}, tilemul.InvalidRequestError, "sparse"),
        (ONES, ONES.T, {"out": "c.csv"}, tilemul.InvalidRequestError, "tilemul matmul -o"),
        (ONES, ONES.T, {"out": "no/such/folder.npy"}, tilemul.InvalidRequestError, "cannot write"),
        (np.ones((2_000_000, 1), "i1"), np.ones((1, 2_000_000), "i1"), {}, tilemul.TooLargeError, "000"),
    ],
)
def test_a_mistake_raises_its_own_error(tm, a, b, options, kind, words):
    with pytest.raises(kind, match=words) as raised:
        tm.matmul(a, b, **options)
    assert 400 <= raised.value.status < 500


def test_async_products_overlap_and_a_client_serves_one_loop_after_another(server, whole_numbers):
    tm, weights, rows = tilemul.AsyncClient(server.url), whole_numbers(16, 8), whole_numbers(20, 1, 16)

    async def multiply():
        w = await tm.put(weights)
        assert_array_equal(await (w.T @ rows[0].T), weights.T @ rows[0].T)
        return await asyncio.gather(*(row @ w for row in rows))

    async def multiply_and_close():
        async with tm:
            return await multiply()

    assert_array_equal(asyncio.run(multiply()), rows @ weights)
    assert_array_equal(asyncio.run(multiply_and_close()), rows @ weights)


@pytest.mark.parametrize("name", ["Client", "Job"])
def test_the_async_class_mirrors_the_blocking_one(name):
    for method_name, method in inspect.getmembers(getattr(tilemul, name), inspect.isfunction):
        if not method_name.startswith("_"):
            mirror = getattr(getattr(tilemul, f"Async{name}"), method_name)
            assert inspect.iscoroutinefunction(mirror)
            assert inspect.signature(mirror).parameters == inspect.signature(method).parameters


@pytest.mark.parametrize("method", ["matmul", "submit", "explain"])
def test_a_file_given_as_a_string_is_told_to_be_a_path(tm, tmp_path, monkeypatch, method):
    monkeypatch.chdir(tmp_path)
    np.save("never-stored.npy", np.eye(2))
    with pytest.raises(tilemul.NotFoundError, match=r"pass pathlib\.Path\('never-stored\.npy'\)"):
        getattr(tm, method)(np.eye(2), "never-stored.npy")
    with pytest.raises(tilemul.NotFoundError, match="'no-file'; store it first"):
        getattr(tm, method)("no-file", "never-stored.npy")


def test_habits_from_other_libraries_get_errors_that_name_them(tm):
    with pytest.raises(tilemul.InvalidRequestError, match="out= takes an array or a file's path, not list"):
        tm.matmul(np.eye(2), np.eye(2), out=[])
    with pytest.raises(tilemul.InvalidRequestError, match=r"the order is put\(x, name\)"):
        tm.put("weights", np.eye(2))

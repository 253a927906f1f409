import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import safetensors.numpy
import scipy.sparse
import scipy.sparse.linalg
from numpy.testing import assert_allclose, assert_array_equal

import tilemul
from tests.client.relay import Fault


def test_a_matrix_comes_back_as_it_went(relayed, whole_numbers, tmp_path):
    x = whole_numbers(700, 500)
    w = relayed.put(x, "sdk-round-trip")
    assert (w.name, w.shape, w.T.shape, w.dtype, w.nbytes) == (
        "sdk-round-trip",
        x.shape,
        x.T.shape,
        x.dtype,
        x.nbytes,
    )
    assert relayed.matrix(w.id).id == relayed.matrix("sdk-round-trip").id == w.id
    assert_array_equal(w.download(), x, strict=True)
    assert_array_equal(w.T.download(), x.T)
    assert_array_equal(np.load(w.download(tmp_path / "w.npy")), x)
    w.delete()
    with pytest.raises(tilemul.NotFoundError):
        relayed.matrix(w.id)


def test_known_content_is_not_sent_again(relayed, relay, whole_numbers, tmp_path):
    x = whole_numbers(60, 50)
    np.save(tmp_path / "x.npy", x)
    safetensors.numpy.save_file({"x": x, "other": x + 1}, tmp_path / "x.safetensors")
    first = relayed.put(x)
    relay.seen.clear()
    again = [
        relayed.put(np.asfortranarray(x), "sdk-known"),
        relayed.put(x.astype(np.float64), dtype="float32"),
        relayed.put(str(tmp_path / "x.npy")),
        relayed.put(tmp_path / "x.safetensors", tensor="x"),
        relayed.put(first, "sdk-alias"),
    ]
    assert [matrix.id for matrix in again] == [first.id] * 5
    assert [seen.nbytes for seen in relay.seen] == [0] * 5
    assert relayed.matrix("sdk-known").id == first.id


def test_put_reads_a_file_and_says_what_it_skipped(tm, tmp_path):
    (tmp_path / "x.csv").write_text("p;q\n1,5;2\n")
    w = tm.put(tmp_path / "x.csv", dtype="float16")
    assert_array_equal(w.download(), np.array([[1.5, 2]], np.float16), strict=True)
    assert "line 1" in " ".join(w.notes)


def test_put_reads_a_pipe(tm, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=("71,72\n",)).start()
    assert tm.put(pipe).download().tolist() == [[71, 72]]


def test_put_names_what_is_wrong_with_a_file(tm, tmp_path):
    np.save(tmp_path / "x.npy", np.ones((9, 9)))
    os.truncate(tmp_path / "x.npy", 300)
    (tmp_path / "empty").touch()
    for name, words in [("x.npy", "truncated"), ("empty", "empty"), ("absent", "No such file")]:
        with pytest.raises(tilemul.BadFileError, match=words):
            tm.put(tmp_path / name)


@pytest.mark.parametrize("name", ["a/b", "..", "", "a b?x=1#", "line\r\nbreak", "\udc80", "matmul"])
def test_an_odd_name_is_only_ever_a_name(relayed, name):
    for call in (
        lambda: relayed.put([[1.0]], name),
        lambda: relayed.matrix(name),
        lambda: relayed.delete(name),
    ):
        with pytest.raises((tilemul.InvalidRequestError, tilemul.NotFoundError)):
            call()


def test_a_handle_keeps_to_its_content_when_the_name_moves(tm, whole_numbers):
    old, new, x = whole_numbers(4, 4), whole_numbers(4, 4), whole_numbers(4)
    pinned, moved = tm.put(old, "sdk-moving"), tm.put(new, "sdk-moving")
    assert_array_equal(x @ pinned, x @ old)
    assert_array_equal(tm.matmul(x, "sdk-moving"), x @ new)
    pinned.delete()
    assert tm.matrix("sdk-moving") == moved


def test_a_list_spans_pages(tm, relay):
    names = {tm.put([[0.25]], f"sdk-page-{index}").name for index in range(3)}
    first_page = httpx.get(f"{tm.url}/v1/matrices?limit=1", trust_env=False).content
    relay.faults.append(Fault("/v1/matrices", answer=(200, {}, first_page)))
    with tilemul.Client(relay.url) as client:
        listed = [matrix.name for matrix in client.matrices()]
    assert listed == [matrix.name for matrix in tm.matrices()]
    assert names <= set(listed)
    assert "after=" in relay.seen[1].target


def test_the_operator_works_on_either_side(tm, whole_numbers):
    x, weights = whole_numbers(5, 5), whole_numbers(5, 5)
    w = tm.put(weights)
    assert_array_equal(x @ w, x @ weights)
    assert_array_equal(w.T @ x, weights.T @ x)
    assert_array_equal(w.T.T @ w.T, weights @ weights.T)
    assert_array_equal(x.tolist() @ w, x @ weights)
    assert_array_equal(tm.matmul(x, w.T, transpose_b=True), x @ weights)
    for form in (scipy.sparse.csr_array, scipy.sparse.coo_array, scipy.sparse.csc_matrix):
        assert_array_equal(form(x) @ w, x @ weights, strict=True)
        assert_array_equal(w @ form(x), weights @ x, strict=True)


def test_a_matrix_never_turns_into_an_array_unasked(tm):
    w = tm.put(np.eye(2))
    for attempt in (np.asarray, np.sum, lambda w: np.dot(np.eye(2), w), lambda w: np.eye(2) + w):
        with pytest.raises(TypeError):
            attempt(w)


def test_a_sparse_matrix_stays_sparse(tm):
    graph = scipy.sparse.random_array((30, 20), density=0.2, rng=1, format="coo")
    w = tm.put(graph)
    assert w.sparse
    assert (w.T.download() != graph.T).nnz == 0


def test_scipys_solvers_run_on_a_stored_matrix(tm):
    system = scipy.sparse.diags_array([-1.0, np.arange(4.0, 28.0), -1.0], offsets=[-1, 0, 1], shape=(24, 24))
    dense, start = system.toarray(), np.ones(24)
    w = tm.put(system)
    solution, failed = scipy.sparse.linalg.cg(w, start, rtol=1e-10)
    assert not failed
    assert_allclose(dense @ solution, start, atol=1e-8)
    values = scipy.sparse.linalg.eigsh(w, k=2, v0=start, return_eigenvectors=False)
    assert_allclose(sorted(values), np.linalg.eigvalsh(dense)[-2:])
    singular = scipy.sparse.linalg.svds(tm.put(dense[:, :10]), k=2, rng=0)[1]
    assert_allclose(sorted(singular), np.linalg.svd(dense[:, :10], compute_uv=False)[1::-1])


def test_threads_share_a_client(tm, whole_numbers):
    rows, weights = whole_numbers(64, 2, 16), whole_numbers(16, 16)
    w = tm.put(weights)
    with ThreadPoolExecutor(8) as pool:
        assert_array_equal(list(pool.map(lambda row: row @ w, rows)), rows @ weights)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_opens_its_own_connection(relay, whole_numbers):
    x = whole_numbers(3, 3)
    with tilemul.Client(relay.url) as tm:
        w = tm.put(x)
        if not (child := os.fork()):
            try:
                os._exit(int(not np.array_equal(x @ w, x @ x)))
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert_array_equal(x @ w, x @ x)
    parent_before, forked, parent_after = (seen.client_port for seen in relay.seen[-3:])
    assert parent_before == parent_after != forked


def test_handles_can_be_pickled_for_another_process(tm, whole_numbers):
    x = whole_numbers(3, 3)
    client, w = pickle.loads(pickle.dumps((tm, tm.put(x).T)))
    assert_array_equal(client.matmul(x, w), x @ x.T)

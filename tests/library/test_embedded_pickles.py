"""An embedded matrix arrives anywhere with its values. What cannot travel is refused when it is sent."""

import copy
import gc
import io
import multiprocessing
import operator
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import tilemul

WEIGHTS = np.random.default_rng(0).integers(-9, 9, (128, 128)).astype(np.float32)
X = np.ones((2, 128), np.float32)
PATIENCE_SECONDS = 120


@pytest.mark.parametrize("method", ["spawn", "forkserver", "fork"])
def test_a_pool_gets_matrices_and_prepared_products_and_sends_them_back(lib, method, tmp_path):
    with tilemul.embedded(data_dir=tmp_path) as folder:
        early = lib.put(WEIGHTS)
        with multiprocessing.get_context(method).Pool(1) as pool:

            def ask(function, *arguments):
                return pool.apply_async(function, arguments).get(PATIENCE_SECONDS)

            assert_array_equal(ask(operator.matmul, X, early.T), X @ WEIGHTS.T)
            for tm in (lib, folder):
                w, sparse = tm.put(WEIGHTS + 1, "w"), tm.put(scipy.sparse.csr_array(WEIGHTS + 2))
                assert_array_equal(ask(operator.matmul, sparse, w), (WEIGHTS + 2) @ (WEIGHTS + 1))
                assert_array_equal(ask(tm.prepare(w, bias=tm.put(X[0])), X), X @ (WEIGHTS + 1) + 1)
                assert_array_equal(ask(tm.prepare(WEIGHTS, clamp=(0, None)), X), (X @ WEIGHTS).clip(0))
                back = ask(copy.copy, w.T)
                assert (back, back.name) == (w.T, "w")
                assert_array_equal(tm.matmul(X, back), X @ (WEIGHTS + 1).T)
            docs = lib.create_collection("docs", 2)
            for unfit in [tilemul.embedded(), *([] if method == "fork" else [lib, docs])]:
                with pytest.raises(tilemul.InvalidRequestError, match="forked"):
                    ask(repr, unfit)


def test_values_stay_behind_only_where_every_worker_has_inherited_them(lib):
    def is_sent(matrix):
        return len(ForkingPickler.dumps(matrix)) > WEIGHTS.nbytes

    early, fork = lib.put(WEIGHTS), multiprocessing.get_context("fork")
    assert is_sent(early)
    with fork.Pool(1):
        late = lib.put(WEIGHTS + 1)
        with fork.Pool(1):
            assert (is_sent(early), is_sent(late)) == (False, True)
            assert len(pickle.dumps(early)) > WEIGHTS.nbytes
    with fork.Pool(1):
        assert not is_sent(late)


@pytest.mark.parametrize("saver", ["pickle", "torch"])
def test_a_saved_matrix_outlasts_its_client_and_goes_with_its_handle(saver):
    file, shared = io.BytesIO(), tilemul._sdk.embedded._shared()
    torch = pytest.importorskip("torch") if saver == "torch" else None
    quantized = tilemul.quantize(WEIGHTS, bits=8)
    with tilemul.embedded() as tm:
        handles = tm.put(WEIGHTS, "w").T, tm.put(WEIGHTS, dtype="bfloat16"), tm.put(quantized)
        (torch.save if torch else pickle.dump)(handles, file)
        for unfit in (tm, tm.create_collection("docs", 2)):
            with pytest.raises(tilemul.InvalidRequestError, match="use a server"):
                pickle.dumps(unfit)
    gc.collect()
    before = shared.matrices()
    file.seek(0)
    loaded = torch.load(file, weights_only=False) if torch else pickle.load(file)
    assert loaded == handles
    assert_array_equal(X @ loaded[0], X @ WEIGHTS.T)
    assert_array_equal(loaded[1].download(), WEIGHTS)
    assert_array_equal(X @ loaded[2].T, tilemul.matmul(X, quantized, transpose_b=True))
    del loaded
    assert shared.matrices() == before

"""`tilemul.sklearn`, against scikit-learn's own transformers and its estimator checks."""

import gc
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse

import tilemul
from tests.library.test_embedded import normal
from tilemul_workers._engine import scan_job

neighbors = pytest.importorskip("sklearn.neighbors")
import sklearn  # noqa: E402
from sklearn.cluster import DBSCAN  # noqa: E402
from sklearn.pipeline import make_pipeline  # noqa: E402
from sklearn.utils.estimator_checks import check_estimator  # noqa: E402

from tilemul.sklearn import KNeighborsTransformer, RadiusNeighborsTransformer  # noqa: E402

BOTH = [KNeighborsTransformer, RadiusNeighborsTransformer]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("kind", BOTH)
def test_the_estimator_checks_pass(kind, metric):
    waived = {
        "check_methods_sample_order_invariance": "scikit-learn waives it for its own: columns are samples"
    }
    results = check_estimator(kind(metric=metric), expected_failed_checks=waived, on_fail=None)
    assert [(each["check_name"], each["exception"]) for each in results if each["status"] == "failed"] == []
    assert sum(each["status"] == "passed" for each in results) > 40


def assert_same_graph(found, expected, *, tolerance=1e-6):
    """Neighbours at equal distances may come in any order, so only the distances are compared in order."""
    assert (type(found), found.shape, found.dtype) == (type(expected), expected.shape, expected.dtype)
    assert found.indptr.tolist() == expected.indptr.tolist()
    np.testing.assert_allclose(found.data, expected.data, atol=tolerance)


@pytest.mark.parametrize("dtype", ["float64", "float32", "int16"])
@pytest.mark.parametrize("mode", ["distance", "connectivity"])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("kind", BOTH)
def test_graphs_are_scikit_learns(kind, metric, mode, dtype):
    x, queries = np.split((300 * normal(110, 6)).astype(dtype), [90])
    extent = {"n_neighbors": 4} if kind is BOTH[0] else {"radius": 600 if metric == "euclidean" else 0.3}
    ours = kind(mode=mode, metric=metric, **extent)
    theirs = getattr(neighbors, kind.__name__)(mode=mode, metric=metric, **extent)
    graph = "kneighbors_graph" if kind is BOTH[0] else "radius_neighbors_graph"
    for ask in (lambda t: t.fit_transform(x), lambda t: t.transform(queries), lambda t: getattr(t, graph)()):
        found, expected = ask(ours), ask(theirs)
        assert_same_graph(found, expected, tolerance=1e-3 if metric == "euclidean" else 1e-6)
        assert found.sorted_indices().indices.tolist() == expected.sorted_indices().indices.tolist()
    assert ours.get_feature_names_out().tolist() == theirs.get_feature_names_out().tolist()
    options = {} if kind is BOTH[0] else {"sort_results": True}
    for given in (None, queries):
        found, expected = (getattr(t, graph.removesuffix("_graph"))(given, **options) for t in (ours, theirs))
        assert list(map(list, found[1])) == list(map(list, expected[1]))
        np.testing.assert_allclose(np.hstack(found[0]), np.hstack(expected[0]), atol=1e-3)


def test_zero_distances_are_stored_and_the_radius_is_included():
    x = np.float32([[0, 0], [3, 4], [0, 0], [9, 9]])
    nearest = KNeighborsTransformer(n_neighbors=2).fit_transform(x)[:1]
    for row in (nearest, RadiusNeighborsTransformer(radius=5).fit_transform(x)[:1]):
        assert (row.indices.tolist(), row.data.tolist()) == ([0, 2, 1], [0, 0, 5])
    assert RadiusNeighborsTransformer(radius=5 - 1e-9).fit_transform(x)[:1].nnz == 2
    if "sparse_interface" in sklearn.get_config():  # the lowest scikit-learn that we allow lacks it
        with sklearn.config_context(sparse_interface="sparray"):
            assert type(KNeighborsTransformer(n_neighbors=1).fit_transform(x)) is scipy.sparse.csr_array


@pytest.mark.parametrize(
    "extent",
    [{"n_neighbors": 3}, {"n_neighbors": 57}, {"radius": 0.6}, {"radius": 1}, {"radius": 1.3}],
    ids=str,
)
def test_sparse_samples_that_share_no_feature_are_neighbours_too(monkeypatch, extent):
    monkeypatch.setattr("tilemul._sdk.neighbours._BATCH_SCORES", 500)
    kind, random = BOTH["radius" in extent], np.random.default_rng(0)
    x = scipy.sparse.random_array(
        (80, 40), density=0.05, rng=random, data_sampler=random.standard_normal
    ).tocsr()
    x, queries = x[:60], x[60:]
    ours = kind(metric="cosine", **extent)
    expected = getattr(neighbors, kind.__name__)(metric="cosine", **extent).fit(x).transform(queries)
    graph = "kneighbors_graph" if kind is BOTH[0] else "radius_neighbors_graph"
    dense = kind(metric="cosine", **extent).fit(x.toarray())
    for samples, asked in [(x.toarray(), queries), (x, queries.toarray()), (x, queries)]:
        assert_same_graph(ours.fit(samples).transform(asked), expected)
    for ask in (lambda t: t.transform(queries), lambda t: getattr(t, graph)(mode="distance")):
        assert_same_graph(ask(ours), ask(dense))
        assert ask(ours).indices.tolist() == ask(dense).indices.tolist()


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("extent", [{"n_neighbors": 7}, {"radius": 1.7}], ids=str)
@pytest.mark.parametrize(
    "named",
    [{}, {"metric": "minkowski", "p": 2, "n_jobs": 1}, {"metric": "l2", "algorithm": "brute"}],
    ids=str,
)
def test_sparse_samples_have_euclidean_neighbours(monkeypatch, named, extent, dtype):
    monkeypatch.setattr("tilemul._sdk.neighbours._BATCH_SCORES", 500)
    kind, random = BOTH["radius" in extent], np.random.default_rng(0)
    x = scipy.sparse.random_array((80, 40), density=0.1, rng=random, data_sampler=random.standard_normal)
    x = x.tocsr().astype(dtype)
    x, queries = x[:60], x[60:]
    ours, theirs = kind(**named, **extent), getattr(neighbors, kind.__name__)(**named, **extent).fit(x)
    expected = theirs.transform(queries)
    expected.data = expected.data.astype(float)  # its type depends on the algorithm
    for samples, asked in [(x.toarray(), queries), (x, queries.toarray()), (x, queries)]:
        assert_same_graph(ours.fit(samples).transform(asked), expected)
    graph = "kneighbors_graph" if kind is BOTH[0] else "radius_neighbors_graph"
    found, expected = (getattr(each, graph)(mode="distance") for each in (ours, theirs))
    np.testing.assert_allclose(found.toarray(), expected.toarray(), atol=1e-6)


def test_sparse_samples_far_from_the_origin_keep_their_distances():
    x = scipy.sparse.csr_matrix([[1e9, 0, 0], [1e9, 3, 4], [1e9, 0, 0], [0, 0, 0]])
    row = KNeighborsTransformer(n_neighbors=2).fit_transform(x)[:1]
    assert (row.indices.tolist(), row.data.tolist()) == ([0, 2, 1], [0, 0, 5])


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_matrix])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_a_radius_of_zero_finds_duplicates(metric, form):
    x = form(np.tile(normal(100, 9, dtype="float32"), (2, 1)))
    graph = RadiusNeighborsTransformer(radius=0, metric=metric).fit_transform(x)
    assert (graph.indices.tolist(), graph.data.any()) == (
        [at for n in range(100) for at in (n, n + 100)] * 2,
        False,
    )


def test_a_pipeline_takes_the_graph_as_precomputed():
    x = normal(200, 2)
    pipeline = make_pipeline(RadiusNeighborsTransformer(radius=0.3), DBSCAN(0.3, metric="precomputed"))
    assert pipeline.fit_predict(x).tolist() == DBSCAN(0.3).fit_predict(x).tolist()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_they_keep_the_8_bit_scan(monkeypatch, metric, dtype):
    scans, run = [], scan_job.ScanJob.run
    monkeypatch.setattr(
        scan_job.ScanJob, "run", lambda *given: scans.append(dict(run(*given))) or dict(scans[-1])
    )
    x = normal(4000, 64, dtype=dtype)
    for transformer in (KNeighborsTransformer(n_neighbors=3), RadiusNeighborsTransformer(radius=0.1)):
        transformer.set_params(metric=metric)
        for ask, rows in [(transformer.fit_transform, x), (transformer.transform, x[:8])]:
            scans.clear()
            assert ask(rows).nnz >= len(rows)
            _, in_8_bits, in_full = sum(scan["passes"] for scan in scans)
            assert in_8_bits > in_full


@pytest.mark.parametrize("client", ["lib", "tm"])
def test_nothing_stays_stored_after_a_refit_or_a_drop(request, client):
    client, x = request.getfixturevalue(client), normal(31, 7)
    mine = client.put(x)
    before = [(each.name, each.id) for each in client.matrices()]
    first = KNeighborsTransformer(client=client).fit(x + 1).fit(x + 2)
    assert len(client.matrices()) == len(before) + 1
    second, copy = sklearn.clone(first).fit(x + 2), pickle.loads(pickle.dumps(first))
    expected = first.transform(x)
    if not (child := os.fork()):
        first = None
        os._exit(0)
    os.waitpid(child, 0)
    assert len(client.matrices()) == len(before) + 2
    first.fit(x)
    for other in (second, copy):
        assert_same_graph(other.transform(x), expected, tolerance=0)
    first.cycle = first
    del first, second, copy, other
    gc.collect()
    assert [(each.name, each.id) for each in client.matrices()] == before
    assert np.array_equal(mine.download(), x)


def test_a_pickle_works_in_another_process_which_leaves_nothing_behind(tm, lib):
    x, before = normal(33, 7), tm.matrices()
    with tilemul.Client(tm.url) as closed_first:
        fitted = [KNeighborsTransformer(client=client).fit(x) for client in (None, lib, closed_first)]
        expected = fitted[2].transform(x).data.tolist()
    pickled = pickle.dumps((x, fitted))
    del fitted
    assert tm.matrices() == before
    program = (
        "import pickle, sys; x, fitted = pickle.load(sys.stdin.buffer); "
        "print([each.transform(x).data.tolist() for each in fitted], fitted[2].client.url)"
    )
    done = subprocess.run([sys.executable, "-c", program], input=pickled, capture_output=True)
    assert (done.stdout.decode().strip(), done.stderr) == (f"{[expected] * 3} {tm.url}", b"")
    assert tm.matrices() == before


def test_samples_that_someone_deleted_are_stored_again(lib):
    fitted = KNeighborsTransformer(client=lib).fit(normal(9, 3))
    expected = fitted.kneighbors()[1]
    lib.matrices()[0].delete()
    assert np.array_equal(fitted.kneighbors()[1], expected)


@pytest.mark.parametrize(
    ("transformer", "x", "text"),
    [
        (KNeighborsTransformer(metric="manhattan"), np.eye(9), "'euclidean' or 'cosine'"),
        (KNeighborsTransformer(mode="near"), np.eye(9), "'distance' or 'connectivity'"),
        (KNeighborsTransformer(n_neighbors=0), np.eye(9), "n_neighbors == 0"),
        (KNeighborsTransformer(n_neighbors=9), np.eye(9), "n_neighbors = 10, n_samples_fit = 9"),
        (KNeighborsTransformer(client="localhost"), np.eye(9), "tilemul.Client"),
        (KNeighborsTransformer(metric="minkowski", p=1), np.eye(9), "only p=2"),
        (KNeighborsTransformer(metric="minkowski", metric_params={"w": [1] * 9}), np.eye(9), "only p=2"),
        (RadiusNeighborsTransformer(radius=np.nan), np.eye(9), "radius is NaN"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_cause(transformer, x, text):
    with pytest.raises(ValueError, match=text):
        transformer.fit_transform(x)

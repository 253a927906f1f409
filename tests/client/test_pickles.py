"""A pickle holds no secret, unless `multiprocessing` is sending it to a worker."""

import base64
import copy
import multiprocessing
import operator
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from sklearn import clone

import tilemul
from tests.servers import local_server
from tilemul.sklearn import KNeighborsTransformer

KEY = "key-that-no-file-may-hold"
X = np.eye(3)


@pytest.fixture(scope="module")
def locked():
    with (
        local_server(env={"TILEMUL_API_KEY": KEY}) as server,
        tilemul.Client(server.url, api_key=KEY) as client,
    ):
        yield client


def vector_store(tm):
    embeddings = pytest.importorskip("langchain_core.embeddings")
    collection = tm.create_collection("docs", 3, exist_ok=True)
    return tilemul.langchain.TilemulVectorStore(collection, embeddings.FakeEmbeddings(size=3))


HANDLES = {
    "client": (lambda tm: tm, lambda tm: tm.matrices()),
    "matrix": (lambda tm: tm.put(X).T, lambda w: X @ w),
    "collection": (lambda tm: tm.create_collection("docs", 3, exist_ok=True), lambda docs: docs.count()),
    "prepared": (lambda tm: tm.prepare(tm.put(X), bias=1), lambda layer: layer(X)),
    "job": (lambda tm: tm.submit(X, X), lambda job: job.result()),
    "vector store": (vector_store, lambda store: store.similarity_search("tea")),
    "transformer": (
        lambda tm: KNeighborsTransformer(n_neighbors=1, client=tm).fit(X),
        lambda fitted: fitted.transform(X),
    ),
}


@pytest.mark.parametrize(("make", "use"), HANDLES.values(), ids=HANDLES)
def test_a_pickle_has_no_key_and_takes_its_loaders(locked, make, use, monkeypatch):
    monkeypatch.delenv("TILEMUL_API_KEY", raising=False)
    handle = make(locked)
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        pickled = pickle.dumps(handle, protocol)
        assert KEY.encode() not in pickled
    with pytest.raises(tilemul.UnauthorizedError):
        use(pickle.loads(pickled))
    use(copy.deepcopy(handle))
    use(pickle.loads(ForkingPickler.dumps(handle)))
    monkeypatch.setenv("TILEMUL_API_KEY", KEY)
    use(pickle.loads(pickled))


def test_a_clone_and_a_spawned_worker_keep_the_key(locked):
    assert clone(KNeighborsTransformer(n_neighbors=1, client=locked)).fit_transform(X).shape == (3, 3)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert (pool.apply_async(operator.matmul, (X, locked.put(X))).get(120) == X).all()


@pytest.mark.parametrize("kind", [tilemul.Client, tilemul.AsyncClient])
def test_no_secret_gets_in_through_a_url(kind, monkeypatch):
    """Nothing is sent: making a client opens no connection."""
    monkeypatch.setenv("http_proxy", f"http://me:{KEY}@127.0.0.1:9")
    monkeypatch.setenv("no_proxy", "")
    client = kind("http://tilemul.invalid/under", api_key=KEY)
    for secret in (KEY.encode(), base64.b64encode(f"me:{KEY}".encode())):
        assert secret in bytes(ForkingPickler.dumps(client))
        assert secret not in pickle.dumps(client)
    assert pickle.loads(pickle.dumps(client)).url == client.url
    for url in (f"http://me:{KEY}@127.0.0.1", f"http://:{KEY}@127.0.0.1", f"http://127.0.0.1/?key={KEY}"):
        with pytest.raises(tilemul.InvalidRequestError, match="api_key") as refusal:
            kind(url)
        assert KEY not in str(refusal.value)

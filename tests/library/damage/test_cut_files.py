"""A stored file that is cut short while it is being read fails its readers, and nothing else."""

import contextlib
import os
import signal
import subprocess
import sys

import httpx
import numpy as np
import pytest
import scipy.sparse

import tilemul
from tests.library.collections import stores
from tests.servers import local_server
from tests.wire import array_of, connect, ended, problem, put, submit
from tilemul_workers._operands import mapping
from tilemul_workers._store.verified import VerifiedFile

W = np.random.default_rng(0).standard_normal((8000, 64), np.float32)
SPARSE = scipy.sparse.random_array((8000, 64), density=0.2, rng=0, dtype=np.float32, format="csr")
SIZES = {"to nothing": lambda size: 0, "by half": lambda size: size // 2, "by a byte": lambda size: size - 1}


@pytest.fixture(params=SIZES)
def cut(request, monkeypatch):
    """Cuts a file as if just after its reader had looked at it. It is restored after the block."""

    @contextlib.contextmanager
    def cut(path):
        sound = path.read_bytes()
        with monkeypatch.context() as patch:
            patch.setattr(VerifiedFile, "is_unchanged", lambda _: True)
            os.truncate(path, SIZES[request.param](len(sound.rstrip(b"\0"))))
            yield
        path.write_bytes(sound)

    monkeypatch.setattr(mapping, "_TRUST_SECONDS", 1000)
    return cut


USES = {
    "in place": lambda tm, w, tmp: tm.matmul(W[:1], w.T, cache_b="never"),
    "packed": lambda tm, w, tmp: tm.matmul(W[:600], w.T, cache_b="always"),
    "top-k": lambda tm, w, tmp: tm.matmul(W[-3:], w.T, top_k=2, metric="cosine")[1],
    "on the left": lambda tm, w, tmp: tm.matmul(w, W[:2].T),
    "rows": lambda tm, w, tmp: w[[7999]],
    "download": lambda tm, w, tmp: w.download(),
    "to a file": lambda tm, w, tmp: w.download(out=tmp / "w.safetensors").read_bytes(),
}


@pytest.mark.parametrize("values", [W, SPARSE], ids=["dense", "sparse"])
def test_a_matrix_is_never_read_as_zeros_nor_cached_so(tmp_path, cut, values):
    with tilemul.embedded(data_dir=tmp_path / "data", threads=2) as tm:
        w = tm.put(values, "w")
        [path] = (tmp_path / "data/matrices").iterdir()
        for name, use in USES.items():
            right = use(tm, w, tmp_path)
            tm.clear_cache()
            with cut(path), pytest.raises(tilemul.DamagedDataError, match="store it again"):
                use(tm, w, tmp_path)
            tm.put(values, "w")
            assert np.sum(use(tm, w, tmp_path) != right) == 0, name


def test_a_prepared_product_keeps_its_stored_bias(tmp_path, cut):
    with tilemul.embedded(data_dir=tmp_path) as tm:
        layer = tm.prepare(W.T, bias=tm.put(W[:, 0]))
        right = layer(W[0])
        with cut(*(tmp_path / "matrices").iterdir()):
            assert np.array_equal(layer(W[0]), right)


@pytest.mark.parametrize("which", [min, max], ids=["labels", "vectors"])
def test_a_collection_is_neither_read_nor_changed(tmp_path, cut, which):
    with stores.opened(tmp_path) as collections:
        docs = stores.create(collections, dim=64)
        stores.upsert(docs, range(8000), W, [{"n": n} for n in range(8000)])
        stores.delete(docs, range(4000))
        rows, path = stores.everything(docs), which((tmp_path / "matrices").iterdir(), key=os.path.getsize)
        for use in (
            stores.everything,
            stores.tidy,
            lambda docs: stores.search(docs, W[-1:]),
            lambda docs: stores.delete(docs, [7999]),
            lambda docs: stores.delete(docs, where={"n": {"$gt": 5000}}),
            lambda docs: stores.upsert(docs, [7999], W[:1]),
        ):
            with cut(path), pytest.raises(tilemul.DamagedDataError, match="'docs'"):
                use(docs)
            assert stores.everything(docs) == rows


def test_a_merge_does_not_pass_on_decay_that_left_no_trace_in_the_files_times(tmp_path, monkeypatch):
    monkeypatch.setattr(mapping, "_TRUST_SECONDS", 1000)
    with stores.opened(tmp_path) as collections:
        docs = stores.create(collections, dim=64)
        stores.upsert(docs, range(8000), W)
        stores.delete(docs, range(4000))
        monkeypatch.setattr(VerifiedFile, "is_unchanged", lambda _: True)
        np.memmap(max((tmp_path / "matrices").iterdir(), key=os.path.getsize), mode="r+")[-9] ^= 1
        with pytest.raises(tilemul.DamagedDataError, match="'docs'"):
            stores.tidy(docs)


def test_a_server_breaks_off_a_download_and_goes_on():
    w = np.random.default_rng(0).integers(1, 9, (4000, 600)).astype(np.float64)  # more than sockets hold
    with local_server() as server, connect(server) as http:
        job = submit(http, json={"a": [[1.0]] * 2000, "b": [[2.0] * 2000]})
        ended(http, job)
        for url, accept, folder in (
            (f"{job}/result", "application/x-npy", "jobs"),
            ("/v1/matrices/w/data", "application/x-npy", "matrices"),
            ("/v1/matrices/w/data", "application/json", "matrices"),
        ):
            put(http, "w", w)
            got = bytearray()
            with http.stream("GET", url, headers={"Accept": accept}) as reply:
                os.truncate(*(server.data_dir / folder).iterdir(), 0)
                with pytest.raises(httpx.RemoteProtocolError):
                    any(map(got.extend, reply.iter_raw()))
            assert bytes(8) not in got
            assert b"0.0" not in got
            problem(http.get(url), 500, "damaged-data")
        put(http, "w", w)
        assert np.array_equal(array_of(http.get("/v1/matrices/w/data")), w)


def test_a_job_whose_operand_is_cut_as_it_runs_fails_as_damaged():
    with local_server() as server, connect(server) as http:
        put(http, "w", np.random.default_rng(0).standard_normal((40_000, 64), np.float32))
        job = submit(http, json={"a": "w", "b": "w", "transpose_b": True, "top_k": 1, "kernel": "portable"})
        while http.get(job).json()["state"] == "queued":
            pass
        os.truncate(*(server.data_dir / "matrices").iterdir(), 5000)
        assert ended(http, job)["error"]["type"] == "urn:tilemul:damaged-data"
        assert http.get("/readyz").status_code == 200


def test_a_bus_error_in_the_programs_own_mapping_is_still_fatal(tmp_path):
    code = """
import os, numpy as np, tilemul
tm = tilemul.embedded(data_dir="data")
tm.put(np.ones(9)).download()
own = np.memmap("own", np.uint8, "w+", shape=9999)
os.truncate("own", 0)
own.sum()
"""
    done = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-c", code], cwd=tmp_path, capture_output=True
    )
    assert (done.returncode, b"Bus error" in done.stderr) == (-signal.SIGBUS, True)

"""Locations through a server, its command line and S3, and what keeps a server under its storage roots."""

import contextlib
import http.server
import multiprocessing
import os
import ssl
import subprocess
import threading
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
import zarr

import tilemul
from tests.object_store import needs_s3, running_s3
from tests.servers import TILEMUL, clean_environment, local_server
from tests.stored_arrays import read_zarr, save_zarr

X = np.random.default_rng(0).standard_normal((3000, 128), np.float32)
W = np.random.default_rng(1).standard_normal((128, 96), np.float32)
Y = tilemul.matmul(X, W)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    base = tmp_path_factory.mktemp("site")
    for name in ("root", "root-alike", "second"):
        save_zarr(base / name / "x", X, chunks=(200, 128))
    roots = [part for name in ("root", "second") for part in ("--storage-root", (base / name).as_uri())]
    keys = {"TILEMUL_API_KEY": "full", "TILEMUL_READ_KEY": "read"}
    with (
        local_server(*roots, "--memory-bytes", "2MiB", "--max-result-bytes", "1MB", env=keys) as server,
        tilemul.Client(server.url, api_key="full") as tm,
    ):
        yield SimpleNamespace(tm=tm, url=server.url, base=base, root=(base / "root").as_uri())


def test_a_job_reads_and_writes_locations_past_the_limit_on_results(site):
    x, y = f"{site.root}/x", f"{site.root}/deep/y"
    job = site.tm.submit(x, site.tm.put(W), out=y)
    assert job.result() == y
    assert read_zarr(y).tobytes() == Y.tobytes()
    record = job.refresh()._record
    assert (record.a_name, record.out) == (x, y)
    assert record.streamed.tiles_done == record.streamed.tiles > 1
    assert (record.streamed.read_bytes, record.streamed.written_bytes) == (X.nbytes, Y.nbytes)
    with pytest.raises(tilemul.ConflictError, match="holds an array already"):
        site.tm.submit(x, W, out=y)
    assert site.tm.matmul(x, -W, out=y, overwrite=True) == y
    assert read_zarr(y).tobytes() == (-Y).tobytes()


def test_results_in_memory_and_put(site):
    x = (site.base / "second/x").as_uri()
    assert site.tm.matmul(x, x, transpose_a=True).tobytes() == tilemul.matmul(X.T, X).tobytes()
    found = site.tm.submit(W.T, x, transpose_b=True, top_k=3).result()
    np.testing.assert_array_equal(found, tilemul.topk(W.T, X.T, 3))
    assert site.tm.explain(x, W[:, 0]).read_bytes == X.nbytes
    assert site.tm.put(x).id == site.tm.put(X).id
    array = zarr.create_array({}, shape=(9, 96), dtype="float32")
    assert site.tm.matmul(X[:9], W, out=array)[...].tobytes() == Y[:9].tobytes()


def test_http_and_the_command_line(site):
    x, query = f"{site.root}/x", {"transpose_a": "true", "out": f"{site.root}/by-http"}
    headers = {"Authorization": "Bearer full"}
    reply = httpx.post(
        f"{site.url}/v1/matmul", params=query | {"a": x, "b": x}, headers=headers, trust_env=False
    )
    assert reply.status_code == 202
    gram = read_zarr(site.tm.job(reply.json()["id"]).result())
    environment = clean_environment({"TILEMUL_URL": site.url, "TILEMUL_API_KEY": "full"})
    for arguments, words in [
        (["put", x, "--name", "from-location"], "3000 x 128"),
        (
            ["matmul", x, "from-location", "--transpose-a", "--out", f"{site.root}/by-command"],
            "wrote file://",
        ),
    ]:
        assert words in subprocess.check_output([*TILEMUL, *arguments], env=environment, text=True)
    assert (
        read_zarr(f"{site.root}/by-command").tobytes() == gram.tobytes() == tilemul.matmul(X.T, X).tobytes()
    )


def test_a_server_has_no_storage_root_by_default(tm, site):
    with pytest.raises(tilemul.ForbiddenError, match="not under a --storage-root"):
        tm.matmul(f"{site.root}/x", W)


def test_the_read_key_reads_but_does_not_write(site):
    with tilemul.Client(site.url, api_key="read") as reader:
        assert reader.matmul(f"{site.root}/x", W[:, 0]).tobytes() == Y[:, 0].tobytes()
        with pytest.raises(tilemul.ForbiddenError, match="read-only"):
            reader.matmul(X, W, out=f"{site.root}/unwritten")


def test_nothing_outside_the_roots_is_read_or_written(site):
    root, outside = site.base / "root", site.base / "root-alike"
    (root / "link").symlink_to(outside)
    for name, key in (("linked-chunk", "c/0/0"), ("linked-metadata", "zarr.json")):
        save_zarr(root / name, X, chunks=(200, 128))
        (root / name / key).unlink()
        (root / name / key).symlink_to(outside / "x" / key)
    before = {path: path.stat().st_mtime_ns for path in outside.rglob("*")}
    forbidden = ["-alike/x", "/link/x", "/link/new", "/linked-chunk", "/linked-metadata"]
    invalid = ["/../root-alike/x", "/%2e%2e/root-alike/x", "/..%2froot-alike/x", "//x", "/..\\x", "/x%00"]
    for location, kind in [
        *((site.root + tail, tilemul.ForbiddenError) for tail in forbidden),
        *((site.root + tail, tilemul.InvalidRequestError) for tail in invalid),
        (site.base.as_uri(), tilemul.ForbiddenError),
    ]:
        with pytest.raises(kind):
            site.tm.matmul(location, W[:, 0])
        with pytest.raises(kind):
            site.tm.put(location)
        with pytest.raises(kind):
            site.tm.matmul(W.T, W, out=location, overwrite=True)
    assert {path: path.stat().st_mtime_ns for path in outside.rglob("*")} == before


@pytest.fixture
def aws(monkeypatch):
    """Sets the `AWS_*` variables to just these."""

    def use(variables):
        for name in [
            name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")
        ]:
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return use


@needs_s3
def test_s3(aws, tmp_path):
    from tilemul_workers._storage.s3_place import store_of

    with running_s3() as variables, tilemul.embedded(memory_bytes="2MiB") as tm:
        aws(variables)
        store = store_of("data")
        save_zarr(tmp_path / "x", X, chunks=(100, 128), shards=(1000, 128))
        np.save(tmp_path / "w.npy", W)
        for path in filter(os.path.isfile, tmp_path.rglob("*")):
            store.put(f"a %2e#?/{path.relative_to(tmp_path)}", path.read_bytes())
        x, w, y = "s3://data/a %2e#?/x", "s3://data/a %2e#?/w.npy", "s3://data/y"
        for sign in (1, -1, 1):
            tm.matmul(x, w, scale=sign, out=y, overwrite=True)
            theirs = zarr.open_array(zarr.storage.ObjectStore(store), path="y")
            assert theirs[...].tobytes() == (sign * Y).tobytes()
            assert len(store.list("y").collect()) == theirs.nchunks + 1
        store.put("y/c/1/0", b"damage")
        with pytest.raises(tilemul.BadFileError, match="'s3://data/y' has a damaged chunk"):
            tm.put(y)
        with pytest.raises(tilemul.NotFoundError, match="s3://data/absent"):
            tm.put("s3://data/absent")
        aws(variables | {"AWS_SECRET_ACCESS_KEY": "wrong"})
        with pytest.raises(
            tilemul.ForbiddenError, match="'s3://data/y': the object store refused"
        ) as refusal:
            tm.put(y)
        assert not any(value.removeprefix("http://") in str(refusal.value) for value in variables.values())


@contextlib.contextmanager
def answering(status, headers=(), host="127.0.0.1", certificate=None):
    """A server on loopback that gives every request one answer, or for None none. It lists their headers."""
    seen, over = [], threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers)
            if status is None:
                over.wait()
                return
            self.send_response(status)
            for name, value in [*headers, ("Content-Length", "0")]:
                self.send_header(name, value)
            self.end_headers()

        do_HEAD = do_PUT = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer((host, 0), Handler) as server:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http{'s' if certificate else ''}://{host}:{server.server_port}", seen
        finally:
            over.set()
            server.shutdown()


KEYS = {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "secret"}


@pytest.mark.parametrize("turned_on", [False, True])
def test_without_credentials_the_metadata_address_is_asked_only_if_that_is_turned_on(aws, turned_on):
    with answering(403) as (endpoint, requests), answering(403) as (metadata, questions):
        switch = {"AWS_EC2_METADATA_DISABLED": "false"} if turned_on else {}
        aws({"AWS_ENDPOINT_URL": endpoint, "AWS_METADATA_ENDPOINT": metadata} | switch)
        with pytest.raises(tilemul.Error, match="s3://data/x"):
            tilemul.matmul("s3://data/x", W)
    assert (bool(questions), bool(requests)) == (turned_on, not turned_on)


@pytest.mark.parametrize(("status", "words"), [(503, "status 503"), (None, "did not answer in time")])
def test_a_store_in_trouble_is_tried_again_and_then_named(aws, status, words, monkeypatch):
    monkeypatch.setattr("tilemul_workers._storage.s3_place._RETRIES", 2)
    if status is None:
        monkeypatch.setattr("tilemul_workers._storage.s3_place._SILENT_SECONDS", 0.5)
    with answering(status) as (endpoint, requests):
        aws(KEYS | {"AWS_ENDPOINT_URL": endpoint})
        with pytest.raises(tilemul.ServerError, match=f"'s3://data/x': .*{words}") as failure:
            tilemul.matmul("s3://data/x", W)
    assert len(requests) > 1
    assert "127.0.0.1" not in str(failure.value)


def test_a_child_forked_after_s3_was_used_says_so_and_does_not_hang(aws):
    with answering(403) as (endpoint, _):
        aws(KEYS | {"AWS_ENDPOINT_URL": endpoint})
        with pytest.raises(tilemul.ForbiddenError):
            tilemul.matmul("s3://data/x", W)
        with (
            multiprocessing.get_context("fork").Pool(1) as pool,
            pytest.raises(tilemul.Error, match="forked"),
        ):
            pool.apply_async(tilemul.matmul, ("s3://data/x", W)).get(60)


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_redirect_leads_to_no_other_server(aws, scheme, tmp_path, monkeypatch):
    pem = tmp_path / "self-signed.pem" if scheme == "https" else None
    if pem:
        command = (
            "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext basicConstraints=CA:FALSE "
            "-addext subjectAltName=IP:127.0.0.1,IP:127.0.0.2 -keyout"
        )
        subprocess.run([*command.split(), pem, "-out", pem], check=True, capture_output=True)
        monkeypatch.setenv("SSL_CERT_FILE", str(pem))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with (
        answering(404, (), "127.0.0.2", pem) as (elsewhere, strays),
        answering(307, [("Location", f"{elsewhere}/other/x")], certificate=pem) as (endpoint, requests),
    ):
        aws(KEYS | {"AWS_ENDPOINT_URL": endpoint})
        with pytest.raises(tilemul.Error, match="s3://data/x"):
            tilemul.matmul("s3://data/x", W)
    assert requests
    assert not strays

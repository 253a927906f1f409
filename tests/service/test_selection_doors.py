"""Selection through each way in: JSON, queries, asyncio, jobs, files, the command line and /v2."""

import asyncio
import gc
import io
import json
import weakref
from pathlib import Path

import jsonschema
import numpy as np
import psutil
import pytest
import safetensors.numpy
import scipy.io
import scipy.sparse

import tilemul
from tests.library.selections import assert_selects, candidates
from tests.servers import wait_until
from tests.service.test_cli import cli, offline  # noqa: F401
from tests.wire import connect, ended, npy, problem, submit, whole_numbers

X, W = whole_numbers(4, 6, seed=71), whole_numbers(6, 9, seed=72)
ALLOW = np.arange(9) % 4 > 0
EXCLUDE = scipy.sparse.eye_array(4, 9, k=2).tocsr()
MASKS = {"allow": ALLOW, "exclude": EXCLUDE}
ABOVE, BEST = MASKS | {"threshold": 0}, MASKS | {"top_k": 7}
STORED = {"b": "doors-w", "allow": "doors-allow", "exclude": "doors-seen"}


def check(found, options=ABOVE, scores=X @ W):
    assert_selects(found, scores, scores, candidates(scores, options), options)


def sparse_json(matrix):
    return {"shape": matrix.shape} | {
        part: getattr(matrix, part).tolist() for part in ("data", "indices", "indptr")
    }


def from_json(members):
    if "values" in members:
        return tuple(
            np.array(members[name]["data"], members[name]["dtype"]) for name in ("values", "indices")
        )
    parts = np.array(members["data"], members["dtype"]), members["indices"], members["indptr"]
    return scipy.sparse.csr_array(parts, shape=members["shape"])


def from_safetensors(content):
    parts = {name.rpartition(".")[2]: array for name, array in safetensors.numpy.load(content).items()}
    return scipy.sparse.csr_array((parts["data"], parts["indices"], parts["indptr"]), shape=parts["shape"])


READERS = {
    ".safetensors": lambda path: from_safetensors(Path(path).read_bytes()),
    ".json": lambda path: from_json(json.loads(Path(path).read_text())),
    ".npz": lambda path: scipy.sparse.csr_array(scipy.sparse.load_npz(path)),
    ".mtx": lambda path: scipy.sparse.csr_array(scipy.io.mmread(path), dtype=np.float32),
}


@pytest.fixture(scope="module")
def http(server, tm):
    for name, matrix in zip(STORED.values(), (W, ALLOW, EXCLUDE), strict=True):
        tm.put(matrix, name)
    with connect(server) as client:
        yield client
    for name in STORED.values():
        tm.delete(name)


@pytest.mark.parametrize("columns", [9, 50_000], ids=["whole", "in pieces"])
@pytest.mark.parametrize("spelling", ["plain", "nested", "typed"])
def test_masks_in_json(http, tm, columns, spelling):
    w, allow = whole_numbers(6, columns, seed=73), np.arange(columns) % 4 > 0
    exclude = scipy.sparse.random_array((4, columns), density=0.3, rng=0).rint().tocsr()
    if spelling == "nested":  # a dense matrix has no stored zeros, which would exclude
        exclude.eliminate_zeros()
    masks = {
        "plain": {"allow": allow.tolist(), "exclude": sparse_json(exclude)},
        "nested": {
            "allow": [allow.astype(int).tolist()],
            "bias": [[0] * columns],
            "exclude": exclude.toarray().tolist(),
        },
        "typed": {
            "allow": {"dtype": "bool", "shape": [columns], "data": allow.tolist()},
            "exclude": sparse_json(exclude) | {"dtype": "float64"},
        },
    }[spelling]
    stored = tm.put(w)
    for wanted in ({"top_k": 7}, {"threshold": 3}):
        reply = http.post("/v1/matmul", json={"a": X.tolist(), "b": stored.id} | masks | wanted)
        assert reply.status_code == 200, reply.text
        check(from_json(reply.json()), wanted | {"allow": allow, "exclude": exclude}, X @ w)
    options = json.dumps({"b": stored.id, "threshold": 3} | masks)
    reply = http.post("/v1/matmul", content=safetensors.numpy.save({"a": X}, {"options": options}))
    check(from_safetensors(reply.content), {"threshold": 3, "allow": allow, "exclude": exclude}, X @ w)
    a = {"name": "A", "datatype": "FP32", "shape": X.shape, "data": X.tolist()}
    reply = http.post(
        f"/v2/models/{stored.id}/infer", json={"inputs": [a], "parameters": masks | {"top_k": 7}}
    )
    assert (
        reply.json()["outputs"][1]["data"]
        == tm.topk(X, w, 7, allow=allow, exclude=exclude)[1].ravel().tolist()
    )
    stored.delete()


@pytest.mark.parametrize("repeats", [1, 40_000], ids=["whole", "in pieces"])
@pytest.mark.parametrize(
    ("name", "make", "text"),
    [
        ("allow", lambda n: [True, None, True] * n, "allow"),
        ("allow", lambda n: [True, "x", True] * n, "allow"),
        ("allow", lambda n: [[True], [True, False]] * n, "allow"),
        ("allow", lambda n: [0, 2, 500] * n, "not a list of columns"),
        ("allow", lambda n: [True, 10**30] * n, "allow"),
        ("allow", lambda n: {str(key): True for key in range(n)}, "allow"),
        ("exclude", lambda n: {"data": [1.0] * n, "indices": [0] * n, "shape": [4, 9]}, "indptr"),
        ("exclude", lambda n: sparse_json(EXCLUDE) | {"indices": [2, 3, 4, 9] * n}, "exclude"),
        ("exclude", lambda n: sparse_json(EXCLUDE) | {"indices": [2.5, 3, 4, 5] * n}, "exclude"),
        ("exclude", lambda n: sparse_json(EXCLUDE) | {"shape": ["4"] * n}, "exclude"),
        ("exclude", lambda n: sparse_json(EXCLUDE) | {"shape": None}, "exclude"),
        ("exclude", lambda n: [[1, 2], [3]] * n, "exclude"),
    ],
)
def test_a_malformed_mask_in_json_is_refused_by_name(http, name, make, text, repeats):
    reply = http.post("/v1/matmul", json={"a": X.tolist(), "b": "doors-w", "top_k": 1, name: make(repeats)})
    assert reply.status_code in (400, 422), reply.text
    assert text in reply.json()["detail"]
    assert "setting an array element" not in reply.text


def test_a_sparse_result_in_json_is_a_mask_for_the_next_request_even_if_empty(http):
    request = {"a": X.tolist(), "b": "doors-w"}
    for threshold in (5, 1000):
        seen = http.post("/v1/matmul", json=request | {"threshold": threshold}).json()
        reply = http.post("/v1/matmul", json=request | {"top_k": 7, "exclude": seen})
        assert reply.status_code == 200, reply.text
        check(from_json(reply.json()), {"top_k": 7, "exclude": from_json(seen)})


def test_masks_in_a_query(http):
    inline = {
        "b": "doors-w",
        "allow": json.dumps(ALLOW.tolist()),
        "exclude": json.dumps(sparse_json(EXCLUDE)),
    }
    for named in (STORED, STORED | {"allow": '"doors-allow"'}, inline):
        check(
            from_safetensors(http.post("/v1/matmul", params=named | {"threshold": 0}, content=npy(X)).content)
        )
    for threshold in ("-Infinity", "-1e9"):
        reply = http.post("/v1/matmul", params=STORED | {"threshold": threshold}, content=npy(X))
        check(from_safetensors(reply.content), MASKS | {"threshold": -np.inf})
    asks = {
        "params": STORED | {"threshold": 0},
        "content": npy(X),
        "headers": {"Accept": "application/x-npy"},
    }
    assert ".npy cannot hold it" in problem(http.post("/v1/matmul", **asks), 406, "invalid-request")
    for name in ("allow", "exclude"):
        reply = http.post("/v1/matmul", params={"b": "doors-w", "top_k": 1, name: ""}, content=npy(X))
        assert name in problem(reply, 422, "invalid-request")


@pytest.mark.parametrize("name", ["2024", "true", "NaN"])
def test_a_stored_mask_may_have_any_name(http, tm, name):
    tm.put(ALLOW, name)
    reply = http.post("/v1/matmul", params=STORED | {"threshold": 0, "allow": name}, content=npy(X))
    check(from_safetensors(reply.content))
    tm.delete(name)


def test_a_large_sparse_result_lies_on_the_disk_until_the_client_hangs_up(http, server):
    def mapped_bytes():
        maps = psutil.Process(server.process.pid).memory_maps()
        return sum(each.size for each in maps if each.path.startswith(str(server.data_dir / "scratch")))

    before, request = mapped_bytes(), {"a": [[1]] * 3000, "b": [[1] * 3000], "a_dtype": "float32"}
    asks = {"json": request | {"threshold": 0}, "headers": {"Accept": "application/x-safetensors"}}
    with http.stream("POST", "/v1/matmul", **asks) as reply:
        assert int(reply.headers["content-length"]) > 8 * 3000**2
        assert mapped_bytes() - before >= 8 * 3000**2
    wait_until(lambda: mapped_bytes() <= before)


def test_a_sparse_result_whose_tiles_were_cut_up_is_freed_without_the_collector():
    gc.disable()
    try:
        with tilemul.embedded() as lib:
            line = np.ones((3000, 1), np.float32)
            kept = lib.matmul(line, line.T.copy(), threshold=0, store_as="kept", progress=True)
            values = weakref.ref(lib._library.matrices.operand(kept.id).data.data)
            kept.delete()
            wait_until(lambda: values() is None, 10)
    finally:
        gc.enable()


def test_the_async_client(http, server, tmp_path):
    async def main():
        async with tilemul.AsyncClient(server.url) as tm:
            w, allow, exclude = [await tm.matrix(name) for name in STORED.values()]
            check(await tm.topk(X, w, 7, **MASKS), BEST)
            check(await tm.matmul(X, w, threshold=0, allow=allow, exclude=exclude))
            check(
                await (await tm.submit(X, w, sparse_result=True, **BEST)).result(),
                BEST | {"sparse_result": 1},
            )
            check(READERS[".json"](await tm.matmul(X, w, out=tmp_path / "y.json", **ABOVE)))
            kept = await tm.matmul(X, w, store_as="doors-async", **ABOVE)
            check(await kept.download())
            await kept.delete()
            assert (await tm.explain(X, w, **ABOVE)).tiles == 1

    asyncio.run(main())


def test_a_jobs_sparse_result_comes_in_each_form_and_in_ranges(http, tm):
    job = submit(http, json={"a": X.tolist(), "threshold": 0} | STORED)
    assert ended(http, job)["outputs"]["result"]["sparse"]
    for accept, read in [
        ("*/*", lambda content: from_json(json.loads(content))),
        ("application/x-safetensors", from_safetensors),
        ("application/octet-stream", from_safetensors),
    ]:
        parts = [
            http.get(f"{job}/result", headers={"Accept": accept, "Range": f"bytes={span}"})
            for span in ("0-100", "101-")
        ]
        assert [part.status_code for part in parts] == [206, 206]
        check(read(b"".join(part.content for part in parts)))
    problem(http.get(f"{job}/result", headers={"Accept": "application/x-npy"}), 406, "invalid-request")
    check(tm.job(job.rpartition("/")[2]).result())


@pytest.mark.parametrize("where", ["embedded", "server", "job"])
def test_a_sparse_result_is_stored_and_written(tm, tmp_path, where):
    with tilemul.embedded() as lib:
        client = lib if where == "embedded" else tm

        def multiply(out=None, **options):
            if where == "job":
                return tm.submit(X, W, **options).result(out=out)
            return client.matmul(X, W, out=out, **options)

        for options in (ABOVE, BEST | {"sparse_result": True}, {"threshold": 1000}):
            kept = multiply(store_as="doors-kept", **options)
            check(kept.download(), options)
            assert np.array_equal(kept @ W.T, kept.download() @ W.T)
            assert client.put(kept.download(), "doors-kept").id == kept.id
            for suffix in (".safetensors", ".json"):
                check(READERS[suffix](multiply(tmp_path / f"y{suffix}", **options)), options)
                check(READERS[suffix](kept.download(tmp_path / f"z{suffix}")), options)
            kept.delete()
        with pytest.raises(tilemul.InvalidRequestError, match=r"write a \.safetensors"):
            multiply(tmp_path / "y.npy", **ABOVE)
        assert not (tmp_path / "y.npy").exists()


@pytest.fixture
def files(offline):  # noqa: F811
    np.save("x.npy", X)
    np.save("w.npy", W)
    np.save("allow.npy", ALLOW)
    np.savetxt("allow.csv", ALLOW, "%d")
    Path("allow.json").write_text(json.dumps(ALLOW.tolist()))
    scipy.sparse.save_npz("seen.npz", EXCLUDE)
    scipy.io.mmwrite("seen.mtx", EXCLUDE)
    np.savetxt("seen.csv", EXCLUDE.toarray(), "%d", ",")


@pytest.mark.usefixtures("files", "http")
@pytest.mark.parametrize("runs", ["offline", "cli"])
def test_the_command_line(request, runs):
    run = request.getfixturevalue(runs)
    line = "matmul x.npy w.npy --allow allow.npy --exclude seen.npz"
    for suffix, read in READERS.items():
        done = run(f"{line} --threshold 0 -o y{suffix}")
        assert (done.code, done.err) == (0, "")
        check(read(f"y{suffix}"))
    for name in ("y.npy", "y.csv"):
        assert "cannot hold a sparse matrix; write .npz" in run(f"{line} --threshold 0 -o", name).err
    printed = np.loadtxt(io.StringIO(run(f"{line} --threshold -3").out), delimiter=",", skiprows=1)
    rows, columns = printed[:, :2].T.astype(int)
    found = scipy.sparse.csr_array((printed[:, 2], (rows, columns)), (4, 9), np.float32)
    check(found, MASKS | {"threshold": -3})
    masks = [("allow.csv", "seen.mtx"), ("allow.json", "seen.csv"), ("0,1,1,1,0,1,1,1,0", "seen.npz")]
    for allow, exclude in masks + [("doors-allow", "doors-seen")] * (runs == "cli"):
        line = f"matmul x.npy w.npy --allow {allow} --exclude {exclude} --json"
        check(from_json(run(f"{line} --top-k 7").json), BEST)
        check(from_json(run(f"{line} --threshold 0").json))
    for typed, threshold in [(".5", 0.5), ("-inf", -np.inf), ("+3", 3)]:
        check(from_json(run("matmul x.npy w.npy --json --threshold", typed).json), {"threshold": threshold})
    np.save("one.npy", [True])
    assert run("matmul one.npy one.npy").code == 0
    np.save("column.npy", W[:, :1])
    assert (
        run("matmul x.npy column.npy --top-k 1 --allow one.npy --json").json["indices"]["data"] == [[0]] * 4
    )


def test_an_allow_for_each_row_at_every_door(cli, http, tm):  # noqa: F811
    best = {"top_k": 7, "allow": np.arange(36).reshape(4, 9) % 4 > 0}
    listed = best["allow"].tolist()
    check(tm.matmul(X, W, placement="workers", **best), best)
    check(tm.submit(X, W, **best).result(), best)
    check(tm.topk(X, W, 7, allow=tm.put(best["allow"])), best)
    body = {"a": X.tolist(), "b": "doors-w", "top_k": 7, "allow": listed}
    check(from_json(http.post("/v1/matmul", json=body).json()), best)
    np.save("x.npy", X)
    np.savetxt("allow.csv", best["allow"], "%d", ",")
    check(from_json(cli("matmul x.npy doors-w --top-k 7 --allow allow.csv --json").json), best)
    a = {"name": "A", "datatype": "FP32", "shape": X.shape, "data": X.ravel().tolist()}
    allow = {"name": "allow", "datatype": "BOOL", "shape": [4, 9], "data": listed}
    reply = http.post("/v2/models/doors-w/infer", json={"inputs": [a, allow], "parameters": {"top_k": 7}})
    values, indices = (np.reshape(each["data"], each["shape"]) for each in reply.json()["outputs"])
    check((values.astype(np.float32), indices), best)


def test_the_command_line_collects_a_jobs_sparse_result(cli, tm):  # noqa: F811
    job = tm.submit(X, W, **ABOVE)
    for suffix, read in READERS.items():
        assert cli("jobs", job.id, "-o", f"y{suffix}").code == 0
        check(read(f"y{suffix}"))
    assert "cannot hold a sparse matrix" in cli("jobs", job.id, "-o", "y.npy").err


def test_the_inference_protocol_gives_dense_selections_and_refuses_sparse_ones(http, tm):
    def infer(*inputs, **parameters):
        a = {"name": "A", "datatype": "FP32", "shape": X.shape, "data": X.ravel().tolist()}
        return http.post("/v2/models/doors-w/infer", json={"inputs": [a, *inputs], "parameters": parameters})

    allow = {"name": "allow", "datatype": "BOOL", "shape": [9], "data": ALLOW.tolist()}
    seen = {"name": "exclude", "datatype": "FP64", "shape": [4, 9], "data": EXCLUDE.toarray().tolist()}
    for reply in (
        infer(allow, seen, top_k=7),
        infer(allow | {"shape": [1, 9]}, top_k=7, exclude=json.dumps(sparse_json(EXCLUDE))),
        infer(top_k=7, allow="doors-allow", exclude="doors-seen"),
    ):
        values, indices = (np.reshape(each["data"], each["shape"]) for each in reply.json()["outputs"])
        check((values.astype(np.float32), indices), BEST)
    [distances] = infer(metric="euclidean").json()["outputs"]
    assert np.float32(distances["data"]).tolist() == tm.matmul(X, W, metric="euclidean").ravel().tolist()
    for parameters in ({"threshold": 0}, {"top_k": 2, "sparse_result": True}):
        assert "only dense tensors" in problem(infer(**parameters), 422, "invalid-request")
    assert infer(allow, seen, threshold=0, store_as="doors-v2").json()["outputs"] == []
    check(tm.matrix("doors-v2").download())
    tm.delete("doors-v2")


def test_the_openapi_document_describes_masks_and_sparse_results(http):
    document = http.get("/openapi.json").json()
    operation = document["paths"]["/v1/matmul"]["post"]

    def conforms(value, part):
        schema = part["content"]["application/json"]["schema"] | {"components": document["components"]}
        return jsonschema.Draft202012Validator(schema).is_valid(json.loads(json.dumps(value)))

    request = {"a": X.tolist(), "threshold": 0} | STORED
    for allow in (ALLOW.tolist(), ALLOW.astype(int).tolist(), [ALLOW.tolist()]):
        asked = request | {"allow": allow, "exclude": sparse_json(EXCLUDE), "bias": [[0] * 9]}
        assert conforms(asked, operation["requestBody"])
        assert conforms(http.post("/v1/matmul", json=asked).json(), operation["responses"]["200"])
    assert not conforms(request | {"exclude": {"rows": [1]}}, operation["requestBody"])

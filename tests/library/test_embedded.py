"""A program moves between the library and a server by changing one line."""

import gc
import json
import multiprocessing
import platform
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
from hypothesis import given, settings, strategies as st

import tilemul
from tests.servers import wait_until
from tests.slow_product import SLOW_OPTIONS, slow_operand
from tilemul._sdk import result_file


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def counters(lib):
    return dict(lib._library.scheduler.counters)


def run_python(code, *arguments):
    done = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def outcome(call):
    try:
        result = call()
    except tilemul.Error as error:
        return type(error), str(error)
    return [
        (part.shape, part.dtype, part.tobytes())
        for part in (result if isinstance(result, tuple) else [result])
    ]


@settings(max_examples=150)
@given(
    shape=st.tuples(st.integers(0, 40), st.sampled_from([0, 1, 33, 600]), st.sampled_from([1, 70, 1100])),
    types=st.tuples(
        *[st.sampled_from(["float32", "float32", "float64", "float16", "bfloat16", "int8", ">i4"])] * 2
    ),
    form=st.sampled_from(["plain", "vector", "stack", "sparse", "column-major"]),
    stored=st.sampled_from(["", "a", "b", "ab"]),
    options=st.fixed_dictionaries(
        {},
        optional={
            "bias": st.just(3),
            "clamp": st.just((0, None)),
            "top_k": st.sampled_from([2, 100]),
            "out_dtype": st.sampled_from(["float16", "int64"]),
        },
    ),
)
def test_the_library_the_service_and_the_workers_give_equal_bits(ray_tm, shape, types, form, stored, options):
    a, b = (9 * normal(*shape[:2])).astype(types[0]), (9 * normal(*shape[1:])).astype(types[1])
    a = {
        "plain": lambda: a,
        "vector": lambda: a.sum(axis=0).astype(a.dtype),
        "stack": lambda: np.stack([a, a[::-1]]),
        "sparse": lambda: scipy.sparse.csr_array(np.where(a > 3, a, 0).astype(np.float32)),
        "column-major": lambda: np.asfortranarray(a),
    }[form]()

    def ask(client, **more):
        left, right = (client.put(x) if name in stored else x for name, x in zip("ab", (a, b), strict=True))
        return outcome(lambda: client.matmul(left, right, **options, **more))

    expected = ask(ray_tm)
    assert ask(ray_tm, placement="workers") == expected
    with tilemul.embedded() as lib:
        assert [ask(lib) for _ in range(4)] == [expected] * 4


@pytest.mark.parametrize("cache_bytes", [None, 0])
def test_a_long_product_has_the_services_bits(ray_tm, cache_bytes):
    a, b = normal(5000, 70), normal(70, 4000)
    with tilemul.embedded(cache_bytes=cache_bytes) as lib:
        stored = lib.put(b)
        plan = lib.explain(a, stored)
        assert (plan.placement, plan.tiles > 1, plan.b.cached) == ("embedded", True, cache_bytes is None)
        assert (a @ stored).tobytes() == ray_tm.matmul(a, b).tobytes()


def test_names_follow_the_servers_rules(tm, lib):
    def story(client):
        said = []
        old = client.put(normal(3, 41), "story")
        client.put(old, "story-twin")
        new = client.put(normal(3, 42), "story", dtype="float16")
        said += [old.id, new.id, new.dtype, client.matrix("story").shape, client.matrix(old.id).name]
        said += [[m.name for m in client.matrices() if m.id in (old.id, new.id)]]
        for call in [
            lambda: client.delete(old.id),
            lambda: client.put(normal(2), "no good"),
            lambda: client.put(3.0),
            lambda: client.put(old.T),
            lambda: client.matmul(old, old),
            lambda: client.matmul(old.T, old, bais=1),
            lambda: client.matmul(old.T, old, top_k=1, store_as="story"),
            lambda: client.matmul(old.T, old, store_as="story-gram").download(),
            lambda: client.pack(old.T, (2, 2), pad=7),
            lambda: client.unpack(client.pack(old, (2, 8)), old.shape),
            lambda: client.pack(old, (0, 2)),
            old.T.download,
        ]:
            said.append(outcome(call))
        for name in ("story-twin", "story", "story-gram"):
            client.delete(name)
        return [*said, outcome(lambda: normal(3) @ old), outcome(lambda: client.matrix("story"))]

    assert story(lib) == story(tm)


def test_old_content_stays_with_its_handle_and_no_longer(lib):
    old = lib.put(normal(9, 9), "w")
    expected = normal(9) @ old
    lib.put(normal(9, 8), "w")
    assert ((normal(9) @ old).tobytes(), lib.cache().entries) == (expected.tobytes(), 1)
    del old
    assert ([matrix.name for matrix in lib.matrices()], lib.cache().entries) == (["w"], 0)


def test_old_content_is_freed_after_its_last_handle_with_no_further_call(lib):
    stored = lib.put(normal(9, 9), "w")
    values = weakref.ref(lib._library.matrices.operand("w").data)
    lib.put(normal(9, 8), "w")
    assert values() is not None
    del stored
    wait_until(lambda: values() is None)


def test_a_nameless_matrix_goes_with_its_last_handle(lib):
    values = []
    for version in range(20):
        stored = lib.put(np.full((9, 9), version))
        values.append(weakref.ref(lib._library.matrices.operand(stored.id).data))
        assert (normal(9) @ stored).shape == (9,)
    wait_until(lambda: not any(each() is not None for each in values[:-1]))
    assert (lib.matrices(), lib.cache().entries) == ([stored], 1)
    layer, twin = lib.prepare(stored.T), lib.matrix(stored.id)
    del stored
    assert lib.matrices() == [twin]
    del twin
    assert (len(lib.matrices()), layer(np.ones(9))[0]) == (1, 171)
    del layer
    wait_until(lambda: values[-1]() is None)


@pytest.mark.parametrize("unname", [lambda lib: lib.delete("w"), lambda lib: lib.put([2], "w")])
def test_a_matrix_that_was_also_stored_without_a_name_outlasts_its_name_by_its_handle(lib, unname):
    nameless = lib.put([1])
    lib.put([1], "w")
    unname(lib)
    assert nameless.download() == [1]
    del nameless
    assert all(matrix.name for matrix in lib.matrices())


@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
def test_changing_an_array_after_put_or_download_does_not_change_the_matrix(lib, form):
    x = form(np.ones((4, 4)))
    stored = lib.put(x)
    x *= 5
    downloaded = stored.download()
    downloaded *= 7
    assert (stored @ np.ones(4)).tolist() == [4] * 4


def test_any_nonzero_byte_is_true(lib):
    flags = np.uint8([[2, 0, 255]]).view(bool)
    assert lib.matmul(flags, flags.T).tolist() == (flags @ lib.put(flags).T).tolist() == [[2]]


def test_files_are_read_and_results_written_as_a_server_would(tm, lib, tmp_path, monkeypatch):
    (table := tmp_path / "x.csv").write_text("first,second\n1,2\n3,4\n")
    np.save(weights := tmp_path / "w.npy", normal(2, 5))
    assert lib.put(str(table)).notes == tm.put(str(table)).notes != ()
    for mapped_bytes in (1 << 30, 0):
        monkeypatch.setattr(result_file, "_MAPPED_BYTES", mapped_bytes)
        for name, options in [
            ("y.npy", {}),
            ("y.json", {}),
            ("y.safetensors", {"top_k": 2}),
            ("y", {"top_k": 2}),
        ]:
            written = [
                x.matmul(table, weights, out=tmp_path / name, **options).read_bytes() for x in (tm, lib)
            ]
            assert written[0] == written[1]
    with pytest.raises(tilemul.InvalidRequestError, match="safetensors"):
        lib.matmul(table, weights, top_k=1, out=tmp_path / "best.npy")
    assert np.array_equal(np.load(lib.put(weights).download(tmp_path / "copy.npy")), normal(2, 5))
    assert not list(tmp_path.glob("*best*"))


def test_the_functions_need_nothing_stored_and_go_where_a_handle_is(tm, lib):
    a, b = np.float32([[1, 2]]), np.float32([[3, 5], [4, 1]])
    for right in (b, lib.put(b), tm.put(b)):
        assert tilemul.matmul(a, right, bias=1).tolist() == [[12, 8]]
        assert [part.tolist() for part in tilemul.topk(a, right, 1, largest=False)] == [[[7]], [[1]]]


def test_the_functions_also_go_where_an_options_handle_is(tm, lib):
    for client in (tm, lib):
        allow = client.put([False, True, False])
        assert tilemul.topk(np.ones(2), np.ones((2, 3)), 1, allow=allow)[1].tolist() == [1]
        allow.delete()


@pytest.mark.parametrize(
    "options", [{"top_k": 1}, {"threshold": 99}, {"top_k": 1, "progress": True}], ids=str
)
def test_closing_it_stops_another_threads_product_and_says_so(lib, options):
    stored = lib.put(normal(1_000_000, 4))
    with ThreadPoolExecutor() as pool:
        product = pool.submit(lib.matmul, stored, stored.T, **options)
        wait_until(lambda: lib.cache().misses)
        lib.close()
        with pytest.raises(tilemul.Error, match="this client is closed"):
            product.result()


def test_what_needs_a_server_says_so(lib):
    for call in (
        lambda: lib.submit([1], [1]),
        lambda: lib.jobs(),
        lambda: lib.matmul([1], [1], placement="workers"),
    ):
        with pytest.raises(tilemul.InvalidRequestError, match="needs a server"):
            call()
    for bad in ({"threads": 0}, {"threads": 1.5}, {"cache_bytes": "lots"}, {"cache_bytes": -1}, {"gpus": -1}):
        with pytest.raises(tilemul.InvalidRequestError, match=next(iter(bad))):
            tilemul.embedded(**bad)


def test_closing_or_dropping_it_ends_its_threads_and_frees_its_memory():
    before, lib = set(threading.enumerate()), tilemul.embedded()
    stored = lib.put(normal(900, 900))
    normal(20_000, 900) @ stored
    assert set(threading.enumerate()) - before
    lib.close()
    assert not set(threading.enumerate()) - before
    with pytest.raises(tilemul.Error, match="closed"):
        normal(900) @ stored
    lib = tilemul.embedded()
    normal(900) @ lib.put(normal(900, 900))
    watched = weakref.ref(lib._library.scheduler.cache)
    del lib
    wait_until(lambda: gc.collect() >= 0 and watched() is None)  # it closes on another thread
    wait_until(lambda: not set(threading.enumerate()) - before)


def test_threads_keep_their_own_results(lib):
    weights = np.random.default_rng(0).integers(-9, 9, (300, 2000)).astype(np.float32)
    stored = lib.put(weights)

    def ask(seed):
        x = np.random.default_rng(seed).integers(-9, 9, (3000 if seed % 50 == 0 else 1 + seed % 3, 300))
        return np.array_equal(x.astype(np.float32) @ stored, x.astype(np.float32) @ weights)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(ask, range(300)))


def in_child(lib, stored):
    x = normal(3, 700)
    results = [(x @ stored).tobytes() for _ in range(3)], (np.tile(x, (9000, 1)) @ stored)[:3].tobytes()
    return results, lib.cache().misses


def test_forked_children_share_what_was_packed_even_while_other_threads_multiply(lib):
    stored, stop = lib.put(normal(700, 800)), threading.Event()
    expected = (normal(3, 700) @ stored).tobytes()

    def keep_busy():
        while not stop.is_set():
            normal(64, 700) @ stored

    with ThreadPoolExecutor(2) as busy:
        for _ in range(2):
            busy.submit(keep_busy)
        try:
            with multiprocessing.get_context("fork").Pool(3) as pool:
                answers = pool.starmap_async(in_child, [(lib, stored)] * 3).get(120)
        finally:
            stop.set()
    assert answers == [(([expected] * 3, expected), 0)] * 3


def test_ctrl_c_stops_a_long_product_and_the_next_one_runs():
    code = f"""
import os, signal, sys, threading, time, tilemul
sys.path.append({str(Path(__file__).parents[2])!r})
from tests.slow_product import SLOW_OPTIONS, slow_operand
signal.signal(signal.SIGINT, signal.default_int_handler)
def interrupt():
    while not tm.cache().entries:
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGINT)
with tilemul.embedded() as tm:
    threading.Thread(target=interrupt).start()
    try:
        tm.matmul(x := slow_operand(tm), x, **SLOW_OPTIONS)
    except KeyboardInterrupt:
        tm.clear_cache()
        print(tm.cache().entries, tm.matmul([2], [3]))
"""
    assert run_python(code) == "0 6\n"


def test_a_slow_product_is_cut_into_tiles_that_ctrl_c_can_come_between(lib):
    assert lib.explain(x := slow_operand(lib), x, **SLOW_OPTIONS).tiles > 1000


def test_it_needs_no_server_package_and_starts_no_process_socket_or_file(tmp_path):
    (tmp_path / "x.csv").write_text("1,2\n3,4\n")
    code = """
import json, os, pathlib, sys
sys.dont_write_bytecode = True
sys.modules.update(dict.fromkeys(["ray", "fastapi", "starlette", "uvicorn", "tilemul_service"]))
seen = []
def watch(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event in ("socket.bind", "socket.connect", "subprocess.Popen", "os.fork", "os.posix_spawn"):
        seen.append(event)
import numpy, tilemul
assert "tilemul_workers" not in sys.modules
sys.addaudithook(watch)
with tilemul.embedded() as tm:
    print(json.dumps([([1.0, 1.0] @ tm.put(sys.argv[1])).tolist(), seen]))
"""
    assert json.loads(run_python(code, tmp_path / "x.csv")) == [[4, 6], []]


def test_the_command_line_multiplies_two_files_without_a_server(tmp_path):
    np.save(tmp_path / "a.npy", np.float32([[1, 2], [3, 4]]))
    code = """
import os, sys
os.environ["TILEMUL_DATA_DIR"] = sys.argv[1]
sys.modules["ray"] = sys.modules["fastapi"] = None
import tilemul
tilemul.local = None
from tilemul_service._cli import main
sys.argv[1:] = ["matmul", sys.argv[2], sys.argv[2]]
main()
"""
    assert run_python(code, tmp_path / "data", tmp_path / "a.npy") == "7.0,10.0\n15.0,22.0\n"


@pytest.mark.parametrize("dtype", ["float64", "float16", "int8"])
def test_a_linear_operators_block_products_are_one_call_each(lib, dtype):
    matrix = np.diag(np.arange(1, 31)).astype(dtype)[:, ::-1][:20]
    operator, block = lib.put(matrix).as_linear_operator(), np.ones((30, 7))
    assert isinstance(operator, scipy.sparse.linalg.LinearOperator)
    assert np.array_equal(operator @ block, matrix @ block)
    assert np.array_equal(operator.T @ block[:20], matrix.T @ block[:20])
    assert counters(lib)["plans"] + counters(lib)["replays"] == 2
    assert np.allclose(scipy.sparse.linalg.svds(operator, 2, rng=0, return_singular_vectors=False), [19, 20])


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_a_sparse_matrixs_vector_is_read_where_it_lies(lib, monkeypatch, dtype):
    random = np.random.default_rng(0)
    lengths = random.choice([0, 3, 40, 300], 103)  # long rows are summed four at a time
    dense = (random.integers(-9, 9, (103, 300)) * (np.arange(300) < lengths[:, None])).astype(dtype)
    stored, wide = lib.put(scipy.sparse.csr_array(dense)), random.integers(-9, 9, (300, 2)).astype(dtype)
    assert (stored @ wide[:, 0] == dense @ wide[:, 0]).all()
    monkeypatch.setattr("tilemul_workers._running.loader.pack_shard", None)
    assert (stored @ wide[:, 1].copy() == dense @ wide[:, 1]).all()


_COUNTS_FRESH_PAGES = """
import numpy, resource, tilemul
with tilemul.embedded() as lib:
    x, weights = numpy.ones((16, 384), "f"), numpy.ones((2000, 384), "f")
    for _ in range(5):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        lib.matmul(x, weights[::2].copy().T)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="is about glibc's allocator")
def test_a_products_buffers_are_reused_by_the_next():
    assert int(subprocess.check_output([sys.executable, "-c", _COUNTS_FRESH_PAGES])) < 100

"""Products over sources and into sinks have the bits of the same products in memory."""

import asyncio
import contextlib
import errno
import gc
import itertools
import os
import pickle
import signal
import subprocess
import sys
import threading
import tracemalloc

import dask.array
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import zarr

import tilemul
from tests.stored_arrays import read_zarr, save_zarr
from tilemul._contract.file_options import BY_CONTENT
from tilemul_workers import Operand, Storage
from tilemul_workers._machine.threads import Crew
from tilemul_workers._planning import streaming
from tilemul_workers._planning.stream_plan import Bounds, Workers
from tilemul_workers._running.pieces import Step, Tiles
from tilemul_workers._storage.folder_place import FolderPlace
from tilemul_workers._storage.staged_result import StagedResult

DEEP = 2 * 65_536 + 300


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def integers(*shape, dtype=np.int8):
    return np.random.default_rng(shape).integers(0, 100, shape).astype(dtype)


def bits(result):
    if scipy.sparse.issparse(result):
        result = result.data, result.indices.astype(int), result.indptr.astype(int)
    parts = result if isinstance(result, tuple) else (result,)
    return [(part.shape, part.dtype, part.tobytes()) for part in parts]


class Slices:
    """The least that a source needs. It counts what is read."""

    def __init__(self, array, on_read=lambda: None):
        self._array, self._on_read = array, on_read
        self.shape, self.dtype, self.read_bytes = array.shape, array.dtype, 0

    def __getitem__(self, where):
        self._on_read()
        self.read_bytes += self._array[where].nbytes
        return self._array[where]


@pytest.fixture
def ctrl_c():
    """Makes SIGINT raise. A process that a script starts in the background ignores it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(scope="module")
def small():
    with tilemul.embedded(threads=2, memory_bytes="1MiB") as embedded:
        yield embedded


_EXCLUDE = scipy.sparse.random(700, 900, 0.3, "csr", rng=0)
CASES = {
    "plain": (np.float32, {}),
    "epilogue": (np.float64, {"bias": normal(900), "scale": normal(900, seed=1), "clamp": (-9, 9)}),
    "by row": (np.float16, {"bias": normal(700), "channel_axis": 0}),
    "zero points": (np.int8, {"a_zero_point": integers(700), "b_zero_point": integers(900)}),
    "rescaled": (np.uint8, {"scale": 1e-4, "out_dtype": "uint8"}),
    "wide integers": (np.int64, {}),
    "cosine": (np.float32, {"metric": "cosine"}),
    "top k": (np.float16, {"top_k": 7}),
    "ties": (np.int8, {"top_k": 600, "largest": False}),
    "masked": (
        np.float32,
        {"top_k": 5, "metric": "euclidean", "exclude": _EXCLUDE, "allow": normal(900) > 1},
    ),
    "few allowed": (np.float32, {"top_k": 5, "allow": np.arange(900) % 400 == 0}),
    "sparse top k": (np.float32, {"top_k": 3, "threshold": 50, "sparse_result": True}),
    "threshold": (np.float16, {"threshold": 40}),
}


@pytest.mark.parametrize(("dtype", "options"), CASES.values(), ids=CASES)
def test_two_sources_give_the_bits_of_two_arrays(small, dtype, options):
    make = normal if np.dtype(dtype).kind == "f" else integers
    a, b = make(700, 300, dtype=dtype), make(300, 900, dtype=dtype)
    assert small.explain(Slices(a), Slices(b), **options).tiles > 1
    assert bits(small.matmul(Slices(a), Slices(b), **options)) == bits(tilemul.matmul(a, b, **options))


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (np.float32, {"bias": 3}),
        (np.float16, {"top_k": 2}),
        (np.int8, {"a_zero_point": 3, "out_dtype": "int64"}),
        (np.float32, {"metric": "cosine"}),
        (np.float32, {"metric": "euclidean", "threshold": 512}),
    ],
)
@pytest.mark.parametrize(("step_depth", "splits"), [(65_536, 3), (24_576, 8)])
def test_a_long_depth_is_cut_only_where_that_keeps_the_bits(
    lib, dtype, options, step_depth, splits, monkeypatch
):
    make = normal if np.dtype(dtype).kind == "f" else integers
    a, b, ways = make(20, DEEP, dtype=dtype), make(DEEP, 18, dtype=dtype), streaming._step_depths
    wanted = bits(lib.matmul(a, b, **options))
    with tilemul.embedded(memory_bytes="20MiB") as tight:
        assert bits(tight.matmul(Slices(a), Slices(b), **options)) == wanted
    monkeypatch.setattr(
        streaming, "_step_depths", lambda product: [step_depth if ways(product)[1:] else DEEP]
    )
    assert lib.explain(Slices(a), b, **options).depth_splits == (1 if "metric" in options else splits)
    assert bits(lib.matmul(Slices(a), Slices(b), **options)) == wanted


@pytest.mark.parametrize("dtypes", ["f4 f4", "f8 f8", "f2 f2", "f4 i1", "f4 f8", "u1 i1"])
@pytest.mark.parametrize("order", ["CC", "CF", "FC", "FF"])
def test_every_kernel_goes_on_from_the_sums_of_the_step_before(lib, dtypes, order, monkeypatch):
    monkeypatch.setattr(streaming, "_step_depths", lambda product: [2048])
    for rows, columns in ((1, 1), (1, 300), (300, 1), (3, 70), (70, 33), (450, 400)):
        a, b = (
            np.asarray(10 * normal(*shape) % 50 - (dtype != "u1") * 25, dtype, own)
            for shape, dtype, own in zip(((rows, 4500), (4500, columns)), dtypes.split(), order, strict=True)
        )
        wanted = bits(lib.matmul(a, b, out_dtype="float64"))
        assert bits(lib.matmul(Slices(a), b, out_dtype="float64")) == wanted
        assert bits(lib.matmul(a, Slices(b), out_dtype="float64")) == wanted
    source = Slices(a)
    assert bits(lib.matmul(source, source, transpose_b=True)) == bits(lib.matmul(a, a.T.copy()))


@pytest.mark.parametrize("mode", ["reproducible", "fast"])
def test_a_gram_product_reads_once_though_a_group_of_its_depth_does_not_fit(mode):
    source = Slices(x := normal(70_000, 200))
    source.chunks = 2048, 200
    with tilemul.embedded(threads=2, memory_bytes="24MiB") as tm:
        assert bits(tm.matmul(source, source, transpose_a=True, mode=mode)) == bits(tilemul.matmul(x.T, x))
    assert source.read_bytes == x.nbytes


def test_a_source_multiplies_by_every_other_kind_of_operand(small):
    a, b = normal(1500, 256), normal(256, 200)
    sparse = scipy.sparse.random(256, 200, 0.1, "csr", np.float32, rng=0)
    for other in (b, b[:, 0], small.put(b), sparse, tilemul.quantize(b.T, 4).T, np.stack([b, b]), b[:, :0]):
        assert bits(small.matmul(Slices(a), other)) == bits(small.matmul(a, other))
    assert bits(small.topk(Slices(a), b[:, 0], 3)) == bits(small.topk(a, b[:, 0], 3))
    assert bits(small.topk(b[:, 0], Slices(a.T), 3)) == bits(small.topk(b[:, 0], a.T, 3))
    assert bits(small.prepare(b)(Slices(a))) == bits(small.matmul(a, b))
    assert bits(small.matmul(Slices(a[:, :0]), b[:0], bias=1)) == bits(np.ones((1500, 200), np.float32))


@pytest.mark.parametrize("options", [{}, {"threshold": 40}, {"threshold": 40, "pairs": "off_diagonal"}])
def test_a_source_against_itself_computes_one_triangle(small, options):
    source = Slices(x := normal(1100, 200))
    extents = small.explain(source, source, transpose_b=True, **options).tile_extents
    assert len(extents) > 1
    assert all(left >= top for top, _, left, _ in extents)
    assert bits(small.matmul(source, source, transpose_b=True, **options)) == bits(
        tilemul.matmul(x, x.T.copy(), **options)
    )


def test_explain_gives_the_bytes_that_are_read_and_more_memory_reads_fewer(small, lib):
    a, b, tall = Slices(normal(900, 400)), Slices(normal(400, 900)), Slices(normal(DEEP, 8))
    small.matmul(a, b)
    assert small.explain(a, b).read_bytes == a.read_bytes + b.read_bytes > lib.explain(a, b).read_bytes
    assert lib.explain(a, b).read_bytes == 2 * 900 * 400 * 4
    lib.matmul(tall, tall, transpose_a=True)
    assert tall.read_bytes == DEEP * 8 * 4
    assert "traffic    reads 4.0 MiB" in str(lib.explain(tall, tall, transpose_a=True))


def save_parquet(folder, x):
    folder.mkdir()
    (folder / "_SUCCESS").touch()
    for number, part in enumerate(np.array_split(x, 11)):
        table = pa.table({"id": np.arange(len(part)), "v": list(part), "w": list(-part)})
        pq.write_table(table, folder / f"part-{number}.parquet", row_group_size=50)
    return folder.as_uri()


def save_npy(path, x):
    np.save(path, x)
    return path.as_uri()


def save_hdf5(path, x):
    return h5py.File(path, "w").create_dataset("x", data=x.astype(">f4"), chunks=(70, 64))


FORMS = {
    "zarr": lambda path, x: save_zarr(path / "a b.zarr", x, chunks=(97, 50)),
    "zarr 2": lambda path, x: save_zarr(path / "x", x, chunks=(50, 200), zarr_format=2, order="F"),
    "shards": lambda path, x: save_zarr(path / "x", x, chunks=(50, 100), shards=(200, 200)),
    "zarr array": lambda path, x: zarr.create_array(path / "x", data=x, chunks=(64, 64)),
    "npy": lambda path, x: save_npy(path / "x.npy", x),
    "npy by columns": lambda path, x: save_npy(path / "x.npy", np.asfortranarray(x.astype(">f4"))),
    "parquet": lambda path, x: save_parquet(path / "x", x),
    "hdf5": lambda path, x: save_hdf5(path / "x.h5", x),
    "dask": lambda path, x: dask.array.from_array(x, chunks=(300, 100)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_read_by_blocks_and_can_be_stored(form, tmp_path):
    x, w = normal(3000, 200), normal(200, 30)
    source, options = FORMS[form](tmp_path, x), {"tensor": "v"} if form == "parquet" else {}
    with tilemul.embedded(memory_bytes="8MiB") as tm:
        assert bits(tm.matmul(source, w, **options)) == bits(tm.matmul(x, w))
        assert bits(tm.matmul(source, source, transpose_a=True, **options)) == bits(tm.matmul(x.T, x))
        assert tm.put(source, **options).id == tm.put(x).id


@pytest.mark.parametrize("form", ["npy", "parquet"])
def test_files_without_chunks_are_read_in_many_blocks(small, form, tmp_path):
    x, w = normal(3000, 200), normal(200, 30)
    source, options = FORMS[form](tmp_path, x), {"tensor": "v"} if form == "parquet" else {}
    assert small.explain(source, w, **options).tiles > 4
    assert bits(small.matmul(source, w, **options)) == bits(small.matmul(x, w))


def test_a_result_goes_to_a_location_or_into_an_array_by_chunks(small, tmp_path):
    x, out = normal(700, 200), (tmp_path / "y").as_uri()
    for b, options in ((x.T, {}), (normal(200, 333), {"bias": 1}), (x[0], {}), (x.T, {})):
        wanted = small.matmul(x, b, **options)
        assert small.matmul(x, b, out=out, overwrite=True, **options) == out
        assert bits(read_zarr(out)) == bits(wanted)
        assert (
            sum(len(files) for *_, files in os.walk(tmp_path / "y"))
            == zarr.open_array(tmp_path / "y").nchunks + 1
        )
        array = zarr.create_array({}, shape=wanted.shape, dtype=wanted.dtype, chunks=(90, 60)[: wanted.ndim])
        assert small.matmul(Slices(x), b, out=array, **options) is array
        assert bits(array[...]) == bits(wanted)


def test_a_location_can_be_replaced_by_its_own_product(small, tmp_path):
    x, w = normal(2000, 64), normal(64, 64)
    location = save_zarr(tmp_path / "x", x, chunks=(100, 64), zarr_format=2)
    for _ in range(3):
        small.matmul(location, w, out=location, overwrite=True)
        x = small.matmul(x, w)
    assert bits(read_zarr(location)) == bits(x)
    with pytest.raises(tilemul.InvalidRequestError, match="also an operand"):
        small.matmul(zarr.open_array(tmp_path / "x"), w, out=zarr.open_array(tmp_path / "x"))


def files_under(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def on_read(number, act):
    reads = iter(range(1, 1 << 30))
    return lambda: next(reads) == number and act()


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("has_old", [False, True])
def test_a_product_that_fails_leaves_what_was_there(small, tmp_path, has_old, error, monkeypatch):
    x, out, put = normal(4000, 100), (tmp_path / "y").as_uri(), FolderPlace.put
    if has_old:
        save_zarr(tmp_path / "y", x, chunks=(500, 100))
    before = files_under(tmp_path)

    def fail_late(place, key, *others, **options):
        if key.startswith("c") and len(files_under(tmp_path)) > len(before) + 3:
            assert bits(read_zarr(out)) == bits(x) if has_old else not (tmp_path / "y/zarr.json").exists()
            raise error
        return put(place, key, *others, **options)

    def interrupt(_):
        if sum(len(files) for *_, files in os.walk(tmp_path)) > len(before) + 2:
            raise KeyboardInterrupt

    if error is OSError:
        monkeypatch.setattr(FolderPlace, "put", fail_late)
    else:
        monkeypatch.setattr("tilemul_workers._running.run.Run.check", interrupt)
    with pytest.raises(error):
        small.matmul(Slices(x), normal(100, 100), out=out, overwrite=True)
    assert files_under(tmp_path) == before


OPEN_ARRAYS = {
    "folder": lambda path, **layout: zarr.create_array(path / "y", **layout),
    "format 2": lambda path, **layout: zarr.create_array(path, name="in/group", zarr_format=2, **layout),
    "shards": lambda path, **layout: zarr.create_array(path / "y", shards=(1000, 100), **layout),
    "memory": lambda _, **layout: zarr.create_array({}, **layout),
}


@pytest.mark.parametrize("form", OPEN_ARRAYS)
def test_an_open_zarr_array_changes_only_once_its_product_has_succeeded(lib, form, tmp_path):
    x, w = normal(30_000, 100), normal(100, 100)
    out = OPEN_ARRAYS[form](tmp_path, data=x, chunks=(500, 100))
    before = files_under(tmp_path)
    with tilemul.embedded(threads=2, memory_bytes="8MiB") as tm:
        with pytest.raises(tilemul.BadFileError, match="division by zero"):
            tm.matmul(Slices(x, on_read(60, lambda: 1 / 0)), w, out=out)
        assert bits(out[...]) == bits(x)
        assert files_under(tmp_path) == before
        tm.matmul(x, w, out=out)
    assert bits(out[...]) == bits(lib.matmul(x, w))
    assert files_under(tmp_path).keys() == before.keys()


def test_a_product_into_an_open_array_removes_the_chunks_that_another_has_staged(small, lib):
    x, w = normal(4000, 100), normal(100, 100)
    out = zarr.create_array(files := {}, data=x, chunks=(100, 100))
    with pytest.raises(tilemul.ConflictError, match="another product"):
        small.matmul(Slices(x, on_read(60, lambda: lib.matmul(-x, w, out=out))), w, out=out)
    assert bits(out[...]) == bits(lib.matmul(-x, w))
    assert len(files) == out.nchunks + 1


def test_zarr_is_read_from_within_an_event_loop(lib, tmp_path):
    location = save_zarr(tmp_path / "x", x := normal(300, 20), chunks=(100, 20))

    async def put():
        return lib.put(location).id

    assert asyncio.run(put()) == lib.put(x).id


def test_of_two_writers_the_later_wins_and_nothing_is_mixed(small, lib, tmp_path):
    x, w, out = normal(4000, 100), normal(100, 100), (tmp_path / "y").as_uri()
    with pytest.raises(tilemul.ConflictError, match="another product"):
        small.matmul(Slices(x, on_read(4, lambda: lib.matmul(-x, w, out=out))), w, out=out)
    assert bits(read_zarr(out)) == bits(lib.matmul(-x, w))


@pytest.mark.parametrize("form", ["zarr", "zarr array", "npy", "parquet"])
def test_a_source_that_changes_fails_the_product(lib, form, tmp_path):
    source = FORMS[form](tmp_path, normal(300, 200))
    path = max(files_under(tmp_path), key=lambda path: path.stat().st_size)
    partner = Slices(normal(200, 3), lambda: path.write_bytes(path.read_bytes()[:-9] + bytes(range(9))))
    with pytest.raises(tilemul.ConflictError, match="changed while it was read"):
        lib.matmul(source, partner, out=(tmp_path / "y").as_uri(), tensor="v")
    assert not (tmp_path / "y").exists()


def test_bad_locations_are_named_with_their_fault(lib, tmp_path):
    x, root = normal(300, 8), tmp_path.as_uri()
    good, damaged = (save_zarr(tmp_path / name, x, chunks=(100, 8)) for name in ("good", "damaged"))
    (tmp_path / "damaged/c/1/0").write_bytes(b"not a chunk")
    zarr.create_group(tmp_path / "group")
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/1").write_text("keep me")
    pickled = save_zarr(tmp_path / "pickled", x, zarr_format=2)
    (path := tmp_path / "pickled/.zarray").write_text(
        path.read_text().replace('"filters": null', '"filters": [{"id": "pickle"}]')
    )
    before = files_under(tmp_path)
    for a, options, kind, words in [
        (f"{root}/absent", {}, tilemul.NotFoundError, "no array at .*absent"),
        (damaged, {}, tilemul.BadFileError, "damaged' has a damaged chunk"),
        (f"{root}/group", {}, tilemul.BadFileError, "group' is a Zarr group"),
        (f"{root}/notes", {}, tilemul.BadFileError, "notes' is not a Zarr array"),
        (pickled, {}, tilemul.BadFileError, "codec 'pickle'"),
        ("file://relative/x", {}, tilemul.InvalidRequestError, "not a location"),
        ("s3://key:secret@bucket/x", {}, tilemul.InvalidRequestError, r"'s3://\.\.\.@bucket/x' is not"),
        (x, {"out": good}, tilemul.ConflictError, "good' holds an array already"),
        (x, {"out": f"{root}/notes", "overwrite": True}, tilemul.ConflictError, "other than a Zarr array"),
        (x, {"out": f"{good}/c", "overwrite": True}, tilemul.ConflictError, "other than a Zarr array"),
        (x, {"out": f"{root}/new", "top_k": 1}, tilemul.InvalidRequestError, "only a dense result"),
        (x, {"out": f"{root}/new", "out_dtype": "bfloat16"}, tilemul.InvalidRequestError, "no bfloat16"),
        (x, {"overwrite": True}, tilemul.InvalidRequestError, "needs a location"),
    ]:
        with pytest.raises(kind, match=words):
            lib.matmul(a, x.T, **options)
    assert files_under(tmp_path) == before


def test_a_node_that_lacks_an_array_does_not_read_it_as_fill_values(tmp_path):
    source = Storage().operand(save_zarr(tmp_path / "x", normal(9, 9)), "a", BY_CONTENT).data
    sent = pickle.dumps(source)
    assert bits(pickle.loads(sent).read_whole()) == bits(normal(9, 9))
    (tmp_path / "x").rename(tmp_path / "elsewhere")
    with pytest.raises(tilemul.NotFoundError, match="every node must see the same storage"):
        pickle.loads(sent)


def test_a_result_that_is_not_in_memory_has_no_limit(lib):
    tall = np.broadcast_to(np.float32(1), (200_000, 4))
    with pytest.raises(tilemul.TooLargeError, match="give a location as out"):
        lib.explain(tall, tall.T)
    plan = lib.explain(tall, tall.T, out="file:///unused")
    assert plan.written_bytes == 200_000**2 * 4
    assert plan.memory_bytes <= 1 << 30


@pytest.mark.parametrize(
    "case",
    ["zarr to zarr", "two sources", "converted", "transposed", "search", "top k", "threshold", "bools"],
)
def test_memory_bytes_holds(case, tmp_path):
    x, budget = normal(24_000, 256), 8 << 20
    narrow, w = x.astype(np.float16), normal(256, 64, dtype=np.float64)
    arguments, options = {
        "zarr to zarr": lambda: (
            (save_zarr(tmp_path / "x", x, chunks=(500, 256)), w),
            {"out": f"file://{tmp_path}/y"},
        ),
        "two sources": lambda: ((Slices(x[:1000]), Slices(x.T)), {"top_k": 1}),
        "converted": lambda: ((x.view(np.int32), w[:, :8]), {}),
        "transposed": lambda: ((narrow[:, :200].T, x), {}),
        "search": lambda: ((x[:200], x.T), {"top_k": 3, "metric": "cosine"}),
        "top k": lambda: ((x[:1000, :8], x[:2000, :8].T), {"top_k": 300}),
        "threshold": lambda: ((x[:1000, :8], x[:2000, :8].T), {"threshold": 15}),
        "bools": lambda: (((flags := x > 0).T, flags), {}),
    }[case]()
    with tilemul.embedded(threads=2, memory_bytes=budget) as tm:
        tm.matmul(*arguments, **options)  # imports take memory too
        gc.disable()
        tracemalloc.start()
        try:
            result = tm.matmul(*arguments, **options, overwrite="out" in options)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
            gc.enable()
    assert peak - sum(getattr(x, "nbytes", 0) for x in (result if case == "top k" else [result])) <= budget


@pytest.mark.parametrize("meanwhile", ["nothing", "a change", "the commit"])
def test_an_attempt_goes_on_from_an_earlier_one_unless_a_source_changed(small, tmp_path, meanwhile):
    x, w, out = normal(4000, 64), normal(64, 64), (tmp_path / "y").as_uri()
    source, library, storage = save_zarr(tmp_path / "x", x, chunks=(100, 64)), small._library, Storage()

    def attempt(share):
        product = library.check(storage.operand(source, "a", BY_CONTENT), Operand(w), {"out": out})
        sink = storage.sink(out, product, "a job", lambda error: isinstance(error, KeyboardInterrupt))
        seen = []

        def watch(progress):
            seen.append(progress)
            if progress > share:
                raise KeyboardInterrupt

        library.scheduler.multiply(product, None, watch, sink=sink)
        return next(filter(None, seen))

    with contextlib.suppress(KeyboardInterrupt):
        attempt(1 if meanwhile == "the commit" else 0.6)
    if meanwhile == "a change":
        zarr.open_array(tmp_path / "x")[0] = 0
        with pytest.raises(tilemul.ConflictError, match="x' changed after the job began"):
            attempt(1)
        assert not (tmp_path / "y").exists()
    else:
        assert attempt(1) > 0.6
        assert bits(read_zarr(out)) == bits(small.matmul(x, w))


def test_a_top_k_may_keep_more_than_a_step_has_columns():
    a, b = integers(17, 2049, dtype=np.int16), integers(257, 2049, dtype=np.int16)
    source, options = Slices(b), {"transpose_b": True, "top_k": 257, "b_zero_point": integers(257)}
    source.chunks = 51, 758
    with tilemul.embedded(threads=3, memory_bytes="1MiB") as tm:
        assert bits(tm.matmul(Slices(a), source, **options)) == bits(tilemul.matmul(a, b, **options))


def test_a_long_depth_fits_where_its_steps_do(small):
    source = Slices(x := normal(DEEP, 8))
    assert bits(small.matmul(source, source, transpose_a=True)) == bits(tilemul.matmul(x.T, x))


@pytest.mark.parametrize("workers", [1, 2])
def test_the_pieces_after_a_restart_have_every_step_that_is_left(lib, workers, monkeypatch, tmp_path):
    monkeypatch.setattr(streaming, "_step_depths", lambda product: [65_536])
    a = zarr.create_array(tmp_path / "a", shape=(6, 2 * 65_536), dtype="float32", chunks=(1, 65_536))
    source = Storage().operand((tmp_path / "a").as_uri(), "a", BY_CONTENT)
    product = lib._library.check(source, Operand(a[:1].T), {})
    plan = streaming.plan_stream(product, Workers(workers, 1, 1 << 30, False), None, is_written=False)
    steps = [Bounds(range(row, row + 1), range(1), depth) for row in range(6) for depth in plan.depths]
    for is_left in itertools.product((False, True), repeat=len(steps)):
        left = [*itertools.compress(steps, is_left)]
        assert [step for piece in plan.pieces(left) for step in piece] == left


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_while_an_open_array_takes_its_chunks_does_not_leave_it_mixed(lib, tmp_path, monkeypatch):
    x, w, move = normal(3000, 20), normal(20, 20), StagedResult._move

    def interrupted(sink, key):
        if key == "c/3/0":
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        move(sink, key)

    out = zarr.create_array(tmp_path / "y", data=x, chunks=(20, 20))
    monkeypatch.setattr(StagedResult, "_move", interrupted)
    with pytest.raises(KeyboardInterrupt):
        lib.matmul(x, w, out=out)
    assert bits(out[...]) == bits(lib.matmul(x, w))
    assert sorted(os.listdir(tmp_path / "y")) == ["c", "zarr.json"]


def test_after_a_write_has_failed_those_that_wait_are_dropped():
    may_end, written = threading.Event(), []
    writes = [lambda: 1 / 0, lambda: may_end.wait(10), lambda: written.append(1)]
    tiles = Tiles(1, lambda *_: writes, 1, is_mirrored=False)
    tiles.add(Step(Bounds(range(1), range(1), range(1)), None), {"result": np.ones((1, 1))})
    tiles._writing[-1].add_done_callback(lambda _: may_end.set())
    tiles.close()
    assert not written


def test_an_array_that_cannot_be_written_is_named(lib, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    x = normal(80, 80)
    save_hdf5(tmp_path / "y.h5", x).file.close()
    with h5py.File(tmp_path / "y.h5") as file, pytest.raises(tilemul.Error, match="cannot write to out"):
        lib.matmul(x, x, out=file["x"])
    monkeypatch.setattr("tilemul_workers._storage.zarr_format.write", full)
    with pytest.raises(tilemul.StorageFullError, match=r"cannot write to the Zarr array at .*/y'.*No space"):
        lib.matmul(x, x, out=zarr.create_array(tmp_path / "y", data=x))


def test_the_new_folders_of_a_location_are_synced(lib, tmp_path, monkeypatch):
    synced, fsync = set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: (synced.add(os.fstat(file).st_ino), fsync(file)))
    lib.matmul(normal(9, 9), normal(9, 9), out=(tmp_path / "new/deep/y").as_uri())
    assert synced >= {path.stat().st_ino for path in (tmp_path, *tmp_path.rglob("*"))}


def test_zarr_arrays_are_read_and_written_while_the_interpreter_exits():
    program = """if True:
        import atexit, numpy, tilemul, zarr
        x, y = (zarr.create_array({}, data=numpy.ones((4, 4))) for _ in "xy")
        atexit.register(lambda: print(tilemul.matmul(tilemul.matmul(x, x, out=y), x)[0, 0]))
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "16.0\n"


@pytest.mark.parametrize(("method", "times"), [("put", 1), ("delete", 1), ("delete", 2), ("delete", 3)])
@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_as_a_claim_is_taken_or_given_up_leaves_one_array(lib, tmp_path, method, times, monkeypatch):
    x, call = normal(50, 50), getattr(FolderPlace, method)
    out = save_zarr(tmp_path / "y", x, chunks=(50, 50))
    count = on_read(times, lambda: signal.raise_signal(signal.SIGINT))
    monkeypatch.setattr(FolderPlace, method, lambda *given, **named: (call(*given, **named), count())[0])
    with pytest.raises(KeyboardInterrupt):
        lib.matmul(x, x, out=out, overwrite=True)
    assert bits(read_zarr(out)) == bits(x if times == 1 else lib.matmul(x, x))
    assert len(files_under(tmp_path)) == 2


def test_the_threads_of_a_crew_that_was_never_closed_end():
    thread = Crew("tilemul-reader", 1).submit(threading.current_thread).result()
    thread.join(60)
    assert not thread.is_alive()

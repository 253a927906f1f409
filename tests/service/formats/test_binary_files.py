import gzip
import io
import json
import mmap
import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest
import safetensors.numpy
import scipy.sparse

from tests.service.formats.samples import dense, read, saved
from tilemul._contract.content_id import content_id
from tilemul._contract.errors import BadFileError, InvalidRequestError, StorageFullError, TooLargeError
from tilemul._contract.wire import npy, tensors
from tilemul_workers._files.conversion import convert
from tilemul_workers._files.scratch import Scratch
from tilemul_workers._store.disk import Disk
from tilemul_workers._store.scratch import DiskScratch
from tilemul_workers._store.witness import Witness

MATRIX = np.array([[1, 0, 2, 0], [0, 0, 0, 3]], np.float32)
CSR = {"format": b"csr", "shape": (1, 2), "data": [1.0], "indices": [0], "indptr": [0, 1]}


def archive(members, method=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as opened:
        for name, content in members.items():
            opened.writestr(name, content)
    return file.getvalue()


@pytest.fixture
def peak_bytes():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


def test_containers_of_one_dense_matrix():
    odd = np.asfortranarray(MATRIX.astype(">f4"))
    files = [saved(save, odd) for save in (np.save, np.savez, np.savez_compressed)]
    for file in [*files, gzip.compress(files[0]), safetensors.numpy.save({"w": MATRIX})]:
        np.testing.assert_array_equal(dense(file), MATRIX, strict=True)
        assert read(file).typed


@pytest.mark.parametrize("form", ["bsr", "coo", "csc", "csr", "dia"])
def test_scipy_npz(form):
    file = saved(scipy.sparse.save_npz, scipy.sparse.coo_array(MATRIX).asformat(form))
    np.testing.assert_array_equal(dense(file), MATRIX, strict=True)


def test_npz_with_a_unicode_format_and_joined_coordinates():
    file = saved(np.savez, format="coo", shape=(1, 2), data=np.uint8([200, 100]), coords=[[0, 0], [1, 1]])
    assert dense(file).tolist() == [[0, 300]]


@pytest.mark.parametrize("save", [lambda arrays: saved(np.savez, **arrays), safetensors.numpy.save])
def test_tensor_picks_one_of_several(save):
    file = save({"bias": np.ones(4), "weight": MATRIX})
    np.testing.assert_array_equal(dense(file, tensor="weight"), MATRIX)
    with pytest.raises(InvalidRequestError, match="pick one with `tensor`: 'bias', 'weight'"):
        read(file)
    with pytest.raises(InvalidRequestError, match="did you mean 'weight'"):
        read(file, tensor="weights")
    with pytest.raises(InvalidRequestError, match="leave `tensor` out"):
        read(saved(np.save, MATRIX), tensor="weight")


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"", "empty"),
        (pickle.dumps(MATRIX), "pickle"),
        (pickle.dumps(MATRIX, 0), "pickle"),
        (gzip.compress(pickle.dumps(MATRIX)), "pickle"),
        (saved(np.savez, np.array([{}])), "pickled"),
        (archive({"model/data.pkl": b"."}), "PyTorch"),
        (archive({"[Content_Types].xml": b""}), "save the sheet as CSV"),
        (archive({"a.csv": b"1"}), "unpack it"),
        (archive({}), "no arrays"),
        (archive({"a.npy": saved(np.save, MATRIX)}, zipfile.ZIP_BZIP2), "compressed in a way"),
        (saved(np.savez, MATRIX)[:-30], "truncated or damaged"),
        (saved(np.savez, MATRIX).replace(MATRIX.tobytes(), bytes(32)), "CRC"),
        (saved(np.savez, **CSR | {"indices": [2]}), "matrix.indices holds 2"),
        (saved(np.savez, **CSR | {"format": b"csc"}), "matrix.indptr must be a vector of 3"),
        (saved(np.savez, **CSR | {"format": b"coo"}), "lacks its 'row'"),
        (saved(np.savez, **CSR | {"format": b"lil"}), "format is 'lil'"),
        (gzip.compress(b"1,2\n")[:-5], "gzip data is truncated"),
        (gzip.compress(gzip.compress(b"1,2\n")), "unknown kind"),
        (b"\x89HDF\r\n\x1a\n", "HDF5"),
        (b"<!DOCTYPE html>\n404", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\nsize 12\n", "git lfs pull"),
        (MATRIX.tobytes(), "unknown kind"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(file, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        read(file)


def test_the_index_of_a_sharded_model_names_the_shard():
    shards = {
        "embed.weight": "model-00001-of-00002.safetensors",
        "lm_head.weight": "model-00002-of-00002.safetensors",
    }
    index = json.dumps({"metadata": {"total_size": 64}, "weight_map": shards}, indent=2)
    for tensor, cause in (
        ("lm_head.weight", "'lm_head.weight' is in 'model-00002-of-00002.safetensors'"),
        ("lm_head", "did you mean 'lm_head.weight'"),
        (None, "index of a model saved in shards"),
    ):
        with pytest.raises(InvalidRequestError, match=cause):
            read(index, tensor=tensor)


@pytest.mark.parametrize(
    ("lead", "notes", "padding"), [(b" ", 0, 0), (b"\r\n\t", 1, 0), (b"", 17 << 20, 0), (b"", 0, 200_000)]
)
def test_safetensors_headers_that_its_own_library_reads(lead, notes, padding):
    entry = {"dtype": "F32", "shape": MATRIX.shape, "data_offsets": [0, MATRIX.nbytes]}
    header = lead + json.dumps({"__metadata__": {"notes": "x" * notes}, "w": entry}).encode() + b" " * padding
    file = len(header).to_bytes(8, "little") + header + MATRIX.tobytes()
    np.testing.assert_array_equal(dense(file), safetensors.numpy.load(file)["w"], strict=True)


def test_a_safetensors_header_of_many_tensors_and_one_over_the_limit():
    file = safetensors.numpy.save({f"layer.{index}": np.float32([index]) for index in range(3000)})
    assert dense(file, tensor="layer.2999").tolist() == [2999]
    with pytest.raises(BadFileError, match="the most is 100,000,000"):
        read((10**8 + 1).to_bytes(8, "little") + file[8:])


class NoRoom(Scratch):
    def empty(self, shape, dtype):
        raise AssertionError("room was taken")


def test_what_would_grow_past_the_limit_is_refused_before_room_is_taken(monkeypatch):
    octets, limited = np.ones((100, 100), np.int8), {"scratch": NoRoom(), "max_bytes": 70_000}
    for matrix in (octets, read(saved(scipy.sparse.save_npz, scipy.sparse.csr_array(octets))).data):
        with pytest.raises(TooLargeError, match="as float64 would take"):
            convert(matrix, "float64", **limited)
    assert convert(octets, "float64", max_bytes=80_000).nbytes == 80_000
    assert convert(np.ones((100, 100)), "float32", max_bytes=1).nbytes == 40_000  # it shrinks
    with pytest.raises(TooLargeError, match="would take 800,000 bytes"):
        read(json.dumps([1] * 100_000), **limited)

    parts = {
        "data": np.int8([]),
        "indices": np.int8([]),
        "indptr": np.zeros(10_001, "i1"),
        "shape": np.array([10_000, 1]),
    }
    monkeypatch.setattr("tilemul._contract.sparse._pointers", None)
    for file in (
        bytes(tensors.encode({f"x.{name}": part for name, part in parts.items()})),
        saved(np.savez, format=b"csr", **parts),
    ):
        with pytest.raises(TooLargeError, match="would take 80,008 bytes"):
            read(file, **limited)


ZEROS = bytes(32 << 20)


@pytest.mark.parametrize(
    ("make", "limit", "cause"),
    [
        (lambda: archive({"a.npy": npy.header((len(ZEROS),), np.dtype("u1")) + ZEROS}), 1 << 20, "limit"),
        (
            lambda: archive({"a.npy": npy.header((1,), np.dtype("u1")) + ZEROS}),
            1 << 30,
            "more than one array",
        ),
        (lambda: gzip.compress(b"0\n" * (1 << 19)) * 1000, 1 << 20, "limit"),
        (lambda: gzip.compress(ZEROS[: 1 << 20]) * 1000, 64 << 30, "unknown kind"),
    ],
)
def test_what_inflates_too_far_is_refused_before_the_memory_is_taken(make, limit, cause, request):
    file = make()
    peak_bytes = request.getfixturevalue("peak_bytes")
    with pytest.raises((TooLargeError, BadFileError), match=cause):
        read(file, max_bytes=limit)
    assert peak_bytes() < 16 << 20


def disk_in(folder, quota_bytes):
    (folder / "scratch").mkdir(exist_ok=True)
    return Disk(folder, [], quota_bytes, Witness(folder, "", 0))


def test_a_large_mapped_file_is_swapped_converted_and_hashed_in_bounded_memory(tmp_path, peak_bytes):
    shape = (2048, 5120)
    source = np.lib.format.open_memmap(tmp_path / "big.npy", "w+", ">f4", shape, fortran_order=True)
    source[-1, -2] = 3
    with open(tmp_path / "big.npy", "rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    scratch = DiskScratch(disk_in(tmp_path, None))
    matrix = convert(read(mapped, scratch=scratch).data, "float64", scratch=scratch)
    content_id(matrix)
    assert (matrix.shape, matrix[-1, -2], matrix.sum()) == (shape, 3, 3)
    assert peak_bytes() < 16 << 20
    assert not list((tmp_path / "scratch").iterdir())


@pytest.mark.parametrize(
    "file",
    [
        saved(np.savez_compressed, MATRIX),
        gzip.compress(saved(np.savetxt, MATRIX)),
        saved(np.save, MATRIX.astype(">f4")),
    ],
    ids=["inflated", "parsed", "swapped"],
)
def test_what_spills_to_scratch_counts_against_the_quota_until_its_array_goes(tmp_path, monkeypatch, file):
    monkeypatch.setattr("tilemul_workers._store.scratch._IN_MEMORY_BYTES", 8)
    disk = disk_in(tmp_path, None)
    row = dense(file, scratch=DiskScratch(disk))[1]
    np.testing.assert_array_equal(row, MATRIX[1])
    assert disk.used_bytes >= MATRIX.nbytes
    del row
    assert disk.used_bytes == 0

    disk = disk_in(tmp_path, MATRIX.nbytes - 1)
    with pytest.raises(StorageFullError, match="quota"):
        read(file, scratch=DiskScratch(disk))
    assert (disk.used_bytes, list(disk.scratch.iterdir())) == (0, [])


@pytest.mark.filterwarnings("ignore:.*created on Python 2")
def test_published_files(published):
    files = {path.stem: path.read_bytes() for path in (published / "npy").glob("*.npy")}
    expected = np.arange(8, dtype=np.float32).reshape(2, 4)
    np.testing.assert_array_equal(dense(files["float_matrix_big_endian"]), expected, strict=True)
    fortran = dense(files["carex_19_Q"])
    assert (fortran.shape, fortran.dtype, fortran.sum()) == ((60, 60), np.uint8, 60)
    with pytest.raises(BadFileError, match="pickled"):
        read(files["py2-objarr"])

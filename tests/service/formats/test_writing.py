import json

import numpy as np
import pytest
import safetensors.numpy
import scipy.io
import scipy.sparse

from tests.service.formats.samples import dense, read
from tilemul._contract.content_id import content_id
from tilemul._contract.dtypes import DTYPES, is_float
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.files import replacing
from tilemul._contract.sparse import canonical
from tilemul_workers._files import writing
from tilemul_workers._files.conversion import convert
from tilemul_workers._files.writing import check_extension, write_matrix

EXTENSIONS = [".npy", ".npz", ".safetensors", ".json", ".mtx", ".csv", ".tsv", ".MTX.gz"]
SPARSE = scipy.sparse.csr_array(np.array([[0, 0, 0], [0.1, 0, -2], [0, 0, 0], [5, 6, 7]]))
TOP = {"values": np.array([[2.5, 1]], "float32"), "indices": np.array([[7, 3]])}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("tilemul._contract.wire.json_writer.PIECE_ITEMS", 2)
    monkeypatch.setattr(writing, "_WRITTEN_CELLS", 2)


def extremes(dtype):
    if is_float(dtype):
        return np.array([[0.1, -0.0, 1e-7], [np.inf, -np.inf, 65000]]).astype(dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array([[low, 1, high], [high - 1, 0, 0]], dtype)


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_every_type_comes_back_bit_for_bit(tmp_path, extension):
    path = tmp_path / f"c{extension}"
    for name, dtype in DTYPES.items():
        notes = write_matrix(path, extremes(dtype))
        assert content_id(dense(path.read_bytes(), dtype)) == content_id(extremes(dtype))
        assert bool(notes) == (name == "bfloat16" and extension in (".npy", ".npz"))
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("extension", [".npy", ".npz", ".safetensors", ".json"])
def test_every_shape_comes_back(tmp_path, extension):
    for shape in [(), (5,), (0, 3), (3, 0), (2, 3, 4)]:
        array = np.arange(np.prod(shape)).reshape(shape)
        write_matrix(tmp_path / f"c{extension}", array)
        np.testing.assert_array_equal(dense((tmp_path / f"c{extension}").read_bytes()), array, strict=True)


@pytest.mark.parametrize("extension", [".npz", ".safetensors", ".json", ".mtx"])
def test_sparse_stays_sparse(tmp_path, extension):
    write_matrix(tmp_path / f"c{extension}", canonical(SPARSE))
    found = convert(read((tmp_path / f"c{extension}").read_bytes()).data, None)
    assert content_id(found) == content_id(canonical(SPARSE))


def test_other_libraries_read_what_we_write(tmp_path):
    def written(name, data):
        write_matrix(tmp_path / name, data)
        return tmp_path / name

    matrix = SPARSE.toarray()
    assert (scipy.sparse.load_npz(written("s.npz", canonical(SPARSE))).toarray() == matrix).all()
    assert (scipy.io.mmread(written("s.mtx.gz", canonical(SPARSE))).toarray() == matrix).all()
    assert (scipy.io.mmread(written("d.mtx", matrix)) == matrix).all()
    assert (np.loadtxt(written("d.csv", matrix), delimiter=",") == matrix).all()
    assert written("v.tsv", np.array([1, 2])).read_text() == "1\n2\n"
    with np.load(written("t.npz", TOP)) as arrays:
        assert arrays["indices"].tolist() == [[7, 3]]
    assert safetensors.numpy.load_file(written("t.safetensors", TOP))["values"].tolist() == [[2.5, 1]]
    assert json.loads(written("t.json", TOP).read_text())["indices"]["data"] == [[7, 3]]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("c.xlsx", np.ones(1), "cannot tell what format"),
        ("c.npy", TOP, "cannot hold several arrays"),
        ("c.csv", canonical(SPARSE), "cannot hold a sparse matrix; write .npz or"),
        ("c.mtx", np.ones((1, 1, 1)), "cannot hold 3 dimensions"),
        ("c.csv", np.ones((0, 3)), "cannot hold the empty shape"),
    ],
)
def test_a_refusal_leaves_the_old_file(tmp_path, name, data, cause):
    (tmp_path / name).write_text("old")
    with pytest.raises(InvalidRequestError, match=cause):
        write_matrix(tmp_path / name, data)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_bad_path_is_known_before_the_product(tmp_path):
    with pytest.raises(InvalidRequestError, match="several arrays"):
        check_extension(tmp_path / "c.csv", several=True)


def test_an_interrupted_write_leaves_the_old_file_and_a_whole_one_keeps_its_mode(tmp_path):
    path = tmp_path / "c.npy"
    path.write_text("old")
    path.chmod(0o600)
    with pytest.raises(KeyboardInterrupt), replacing(path):
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
    write_matrix(path, np.ones(1))
    assert (np.load(path).tolist(), path.stat().st_mode & 0o777) == ([1], 0o600)


@pytest.mark.parametrize("name", ["y.parquet", "y.zarr", "y.H5", "y.txt", "y.pt", "y.npz", "y.npy.gz"])
def test_out_never_writes_one_format_under_the_name_of_another(any_tm, tmp_path, name):
    (folder := tmp_path / "results").mkdir()
    eye, stored = np.eye(2), any_tm.put(np.eye(2))
    for write in (
        lambda out: any_tm.matmul(eye, eye, out=out),
        lambda out: any_tm.topk(eye, eye, 1, out=out),
        lambda out: any_tm.prepare(stored)(eye, out=out),
        stored.download,
    ):
        with pytest.raises(InvalidRequestError, match=r"out= writes \.npy, \.safetensors, \.json, and not"):
            write(folder / name)
    assert not list(folder.iterdir())

"""Parquet, .fvecs, .bvecs and .fbin."""

import decimal
import gzip
import struct
import subprocess
import sys

import httpx
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from tests.service.formats.samples import dense, fbin, parquet, read, saved, vecs
from tilemul._contract.errors import BadFileError, InvalidRequestError, TooLargeError

MATRIX = np.array([[0.5, -1.25, 3], [0.75, 0.25, 1e-7]], np.float32)
ROWS = MATRIX.tolist()
FRAME = pd.DataFrame(MATRIX, columns=["x", "y.z", "y"])
FLOATS = pa.list_(pa.float32())


@pytest.mark.parametrize(
    "file",
    [
        saved(FRAME.to_parquet),
        saved(FRAME.set_axis([7, 3]).to_parquet, compression="zstd"),
        saved(FRAME.assign(id=[7, 3], year=[1, 2]).set_index(["id", "year"]).to_parquet),
        saved(FRAME.assign(word=["a", "2"], tag=pd.Categorical(["u", "v"]), at=pd.Timestamp(0)).to_parquet),
        saved(pd.DataFrame(MATRIX).to_parquet),
        saved(pd.DataFrame({"id": [7, 3], "text": ["a", None], "embedding": list(MATRIX)}).to_parquet),
        parquet({**FRAME, "__index_level_0__": [7, 3]}),
        parquet({"v": pa.array(ROWS, FLOATS), "tags": [["a"], []]}, row_group_size=1),
        parquet({"v": pa.array(ROWS, FLOATS)}, store_schema=False, use_compliant_nested_type=False),
        parquet({"v": pa.array(ROWS, pa.large_list(pa.float32()))}, data_page_version="2.0"),
        parquet({"v": pa.array(ROWS, pa.list_(pa.float32(), 3))}),
        parquet({"v": pa.FixedShapeTensorArray.from_numpy_ndarray(MATRIX)}),
        gzip.compress(saved(FRAME.to_parquet)),
    ],
    ids=range(13),
)
def test_parquet_as_pandas_and_pyarrow_save_it(file):
    np.testing.assert_array_equal(dense(file), MATRIX, strict=True)


def test_parquet_types():
    for dtype in ("bool", "int8", "uint64", "float16", "float64"):
        matrix = np.array([[1, 0], [0, 2**64 - 1 if dtype == "uint64" else 1]], dtype)
        for columns in ({"a": matrix[:, 0], "b": matrix[:, 1]}, {"v": list(matrix)}):
            np.testing.assert_array_equal(dense(parquet(columns)), matrix, strict=True)
    mixed = parquet({"a": [2**40], "b": np.float32([0.5]), "c": [True], "d": [decimal.Decimal("1.15")]})
    assert dense(mixed).tolist() == [[2**40, 0.5, 1, 1.15]]
    assert dense(parquet({"v": pa.array([], pa.list_(pa.float32(), 3))})).shape == (0, 3)


def test_tensor_picks_a_parquet_column_and_notes_name_what_is_skipped():
    file = parquet({"id": [7, 3], "text": ["a", "b"], "title": ROWS, "body": [[1], [2]]})
    assert dense(file, tensor="title").tolist() == ROWS
    assert dense(file, tensor="id").tolist() == [[7], [3]]
    with pytest.raises(InvalidRequestError, match="pick one with `tensor`: 'title', 'body'"):
        read(file)
    with pytest.raises(InvalidRequestError, match="'text' holds text"):
        read(file, tensor="text")
    assert read(parquet({"id": [7, 3], "v": ROWS})).notes == ["skipped the column 'id'"]


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"v": [[1, 2], [3, 4], [5], [6, 7, 8]]}, "ragged: the list at row index 2 has length 1"),
        ({"v": [[1, 2], [3, 4], None]}, "'v' has a missing value at row index 2"),
        ({"v": [[1, 2], [3, 4], [5, 6], [7, None]]}, "'v' has a missing value at row index 3"),
        ({"a": [1, 2], "b": [3, None]}, "'b' has a missing value at row index 1"),
        ({"a": [1], "b": [None]}, "'b' has the type 'null'"),
        ({"n": [1], "v": [[[1.5]]]}, "'v' has the type 'list<"),
        ({"n": [1], "v": [{"values": [1.5]}]}, "'v' has the type 'struct<"),
        ({"n": [1], "v": [MATRIX.tobytes()]}, "'v' has the type 'binary'"),
        ({"n": [1], "v": ["[0.5, 1.5]"]}, "'v' holds numbers as text"),
        ({"n": [1, 2, 3], "x": ["0.5", "n/a", "-1e3"]}, "'x' holds numbers as text"),
        ({"Unnamed: 0": [0], "x": [0.5]}, "pandas' index"),
        ({"n": [2**53 + 1], "x": [0.5]}, "'n' holds whole numbers that float64"),
        ({"word": ["a"]}, "no column of numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("batch_bytes", [1, 1 << 20])
def test_parquet_that_would_give_a_wrong_matrix_is_refused(columns, cause, batch_bytes, monkeypatch):
    monkeypatch.setattr("tilemul_workers._files.arrow_files.CHUNK_BYTES", batch_bytes)
    with pytest.raises(BadFileError, match=cause):
        read(parquet(columns))


def test_a_parquet_matrix_over_the_limit_is_refused_before_it_is_decoded(monkeypatch):
    monkeypatch.delattr("tilemul_workers._files.arrow_files._numbers")
    for columns in ({"v": list(np.zeros((100, 200)))}, {"a": np.zeros(10_000, "u1"), "b": np.zeros(10_000)}):
        with pytest.raises(TooLargeError, match="160,000 bytes"):
            read(parquet(columns), max_bytes=159_999)


def test_a_footer_that_would_make_pyarrow_abort_is_only_an_error():
    file = parquet({"v": ROWS}, row_group_size=1, store_schema=False)
    footer = len(file) - 8 - int.from_bytes(file[-8:-4], "little")
    refused = 0
    for at in range(footer, len(file) - 8):
        try:
            read(file[:at] + bytes([file[at] ^ 0x10]) + file[at + 1 :], max_bytes=1 << 20)
        except (InvalidRequestError, TooLargeError):
            refused += 1
    assert refused


def test_a_text_table_is_read_without_the_slow_import_of_pandas():
    code = "import sys, tilemul_workers as f; f.read_matrix(b'w,x\\na,2'); sys.exit('pandas' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


# Some of these counts begin as JSON, a pickle, gzip or UTF-32 does.
@pytest.mark.parametrize(
    "shape", [(1, 1), (5, 1), (4, 128), (91, 123), (640, 1152), (35_615, 2), (65_279, 3)]
)
def test_vector_files_are_read_in_place(shape):
    floats = np.random.default_rng(0).standard_normal(shape, np.float32)
    octets = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    for file, expected in ((vecs(floats), floats), (vecs(octets), octets), (fbin(floats), floats)):
        found = dense(file)
        np.testing.assert_array_equal(found, expected, strict=True)
        assert np.shares_memory(found, np.frombuffer(file, np.uint8))
        unaligned = dense(memoryview(b"." + file)[1:])
        assert unaligned.flags.aligned
        np.testing.assert_array_equal(unaligned, expected)


def test_vector_files_that_are_gzipped_or_begin_as_safetensors_does():
    wide = np.ones((40, 1000), np.float32)
    for write in (vecs, fbin):
        np.testing.assert_array_equal(dense(gzip.compress(write(wide))), wide)
    for byte in b"{ \n":
        sift = np.array([[0, 0, 0, 0, byte, 5, 9]] * 2, np.uint8)
        np.testing.assert_array_equal(dense(vecs(sift)), sift)


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (vecs(MATRIX)[:-1], "must add up exactly"),
        (vecs(np.ones((2, 640), np.float32))[:-4], "must add up exactly"),
        (fbin(MATRIX) + bytes(4), "must add up exactly"),
        (vecs(MATRIX[:1]) + vecs(MATRIX[:, :1]), "must add up exactly"),
        (struct.pack("<2I", 2**32 - 1, 1024), "must add up exactly"),
        (vecs(np.ones((3, 8), np.uint8)), r"ambiguous.*\.fvecs of shape \(1, 8\).*\.bvecs of shape \(3, 8\)"),
        (vecs(np.int32([[5, 900_000_000, -1], [0, 70_000, 3]])), r"integers of \.ivecs"),
        (fbin(np.int32([[5, 9, -1], [0, 70_000, 3]])), r"integers of \.ibin"),
    ],
    ids=range(8),
)
def test_doubtful_vector_files_are_refused(file, cause):
    with pytest.raises(BadFileError, match=cause):
        read(file)


def test_text_whose_size_adds_up_as_a_vector_file_stays_text():
    # The byte order mark is the length 65,279, and that many characters follow it.
    file = ("1,2\n3,4" + " " * (65_279 - 7)).encode("utf-32")
    assert dense(file).tolist() == [[1, 2], [3, 4]]


def test_the_server_stores_and_multiplies_them(tm, server, tmp_path):
    matrix = np.random.default_rng(0).integers(-9, 9, (91, 123)).astype(np.float32)
    ones = tm.put(np.ones((123, 2), np.float32))
    expected = matrix @ ones.download()
    for file in (vecs(matrix), fbin(matrix), parquet({"v": list(matrix)})):
        (path := tmp_path / "vectors").write_bytes(file)
        assert tm.put(path).id == tm.put(matrix).id
        np.testing.assert_array_equal(tm.matmul(path, ones), expected)
        reply = httpx.post(f"{server.url}/v1/matmul", params={"b": ones.id}, content=file, trust_env=False)
        np.testing.assert_array_equal(dense(reply.content), expected)

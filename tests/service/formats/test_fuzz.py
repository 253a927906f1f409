"""Damaged files give a sound matrix or one of our own errors. FUZZ_ROUNDS makes the search longer."""

import contextlib
import gzip
import os
import random

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse

from tests.service.formats.samples import fbin, ipc, ipc_stream, parquet, read, saved, spark, vecs, zipped
from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import DTYPES
from tilemul._contract.errors import InvalidRequestError, TooLargeError
from tilemul._contract.file_options import BY_CONTENT
from tilemul._contract.options import parse_options
from tilemul._contract.sparse import canonical, to_scipy
from tilemul._contract.wire import messages, tensors
from tilemul_workers import Reading, read_file_rows
from tilemul_workers._files.conversion import convert

pytestmark = pytest.mark.filterwarnings("error")

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "400"))
MATRIX = np.array([[1.5, 0], [-3, 4]])
SPARSE = canonical(scipy.sparse.csr_array(MATRIX))
SEEDS = {
    "npy": saved(np.save, MATRIX),
    "npz": saved(np.savez_compressed, MATRIX),
    "sparse npz": saved(scipy.sparse.save_npz, scipy.sparse.csc_array(MATRIX), compressed=False),
    "safetensors": bytes(tensors.encode({"x": SPARSE}, {"k": "v"})),
    "parquet lists": parquet({"id": [1, 2], "v": MATRIX.tolist()}, store_schema=False, row_group_size=1),
    "parquet columns": parquet({"word": ["a", "b"], "x": MATRIX[0], "y": [1, 2]}, compression="none"),
    "spark": parquet(
        {"id": [1, 2], "v": spark((1, None, None, [1, 2]), (0, 2, [1], [3]))}, compression="none"
    ),
    "arrow": ipc({"id": ["a", "b"], "tag": pa.array(["u", None]).dictionary_encode(), "v": MATRIX.tolist()}),
    "arrow stream": ipc_stream({"id": [1, 2], "x": MATRIX[0], "w": ["a", "b"]}),
    "parts": zipped({"k=1/part-0.csv": b"id,x\n1,2\n", "k=2/part-1.csv": b"id,x\n3,4\n"}),
    "npz with ids": saved(np.savez, ids=["a", "b"], x=MATRIX),
    "json lines": b'{"id":1,"v":[1,2],"m":{"a":1}}\n{"id":"b","v":[3,4]}\n',
    "json columns": b'{"ids":[1,2],"v":[[1],[2]],"x":[1,2],"w":["a","b"]}',
    "json split": b'{"columns":["id","x"],"data":[[1,2],[3,4]]}',
    "ids last": b'e0,e1,note,id\n1,2,"a\nb",7\n3,4,,8\n',
    "fvecs": vecs(MATRIX.astype(np.float32)),
    "bvecs": vecs(np.uint8([[1, 2, 3], [4, 5, 6]])),
    "fbin": fbin(MATRIX.astype(np.float32)),
    "gzip": gzip.compress(b"1,2\n3,4\n", mtime=0),
    "csv": b'Title\nid,x,y\na,1.5,"2"\nb,-3,4e0\n',
    "r": b'"V1" "V2"\n"1" 1.5 0\n"3" 4 7\n',
    "word2vec": b"3 2\ncat 0.5 1.5\n## 2.5 3.5\n, 1 2\n",
    "octave": b"# name: x\n# type: matrix\n 1 1 2\n 1 2 3\n",
    "german": b"1,5;2.000\n-3;4\n",
    "utf-16": "1\t2\n3\t4\n".encode("utf-16"),
    "json": b'[[1.5, "NaN"], [-3, 9007199254740993]]',
    "sparse json": b'{"shape":[2,2],"dtype":"int8","data":[1,2],"indices":[1,1],"indptr":[0,2,2]}',
    "coordinate": b"%%MatrixMarket matrix coordinate integer skew-symmetric\n3 3 2\n2 1 5\n3 1 -1\n",
    "array": b"%%MatrixMarket matrix array real symmetric\n2 2\n1\n2.5\n3\n",
}
TOKENS = [
    *(bytes([byte]) for byte in b"0123456789-.,;|eE \t\r\n\"'[]{}()#%\\\0\x1a\x1c\xff"),
    *b"null true nan inf 1e999 1e18 4294967296 18446744073709551616 [] {} \\ud800".split(),
    *(char.encode() for char in "\u00a0\u00b2\u0663\u2028\ufeff"),
    b"9" * 400,
]


def damaged(seed):
    generator = random.Random(0)
    for _ in range(ROUNDS):
        file = bytearray(seed)
        for _ in range(generator.choice([1, 1, 2, 5])):
            start, token = generator.randrange(len(file) + 1), generator.choice(TOKENS)
            if generator.random() < 0.2:
                token = generator.randbytes(generator.randrange(3))
            # Most changes keep the length, or they would never get past a binary format's own checks.
            length = generator.choice([len(token), len(token), len(token), 0, 1, 6, len(file)])
            file[start : start + length] = token
        yield bytes(file)


@pytest.mark.parametrize("name", SEEDS)
def test_damaged_files(name):
    read(SEEDS[name])
    for file in damaged(SEEDS[name]):
        try:
            matrix = convert(read(file, max_bytes=1 << 20).data, None)
        except (InvalidRequestError, TooLargeError) as error:
            message = str(error)
        else:
            message = ""
            assert matrix.dtype in DTYPES.values()
            if isinstance(matrix, Csr):
                to_scipy(matrix).check_format(full_check=True)
                assert to_scipy(matrix).has_canonical_format
        assert message.isprintable(), file
        assert len(message) < 1000, file


@pytest.mark.parametrize("name", ["spark", "arrow", "json lines", "json columns", "ids last"])
def test_damaged_files_for_a_collection(name):
    for file in damaged(SEEDS[name]):
        with contextlib.suppress(InvalidRequestError, TooLargeError, UnicodeDecodeError):
            for rows in read_file_rows([("", file)], Reading(BY_CONTENT, 1 << 20, for_collection=True)):
                assert {len(x) for x in (rows.ids, rows.metadata) if x} <= {len(rows.vectors)}


def test_damaged_requests():
    seed = bytes(messages.encode_request(SPARSE, MATRIX.T, {"bias": np.ones(2), "clamp": (0, None)}))
    for body in damaged(seed):
        try:
            if request := messages.decode_request(body):
                parse_options(request.options)
        except InvalidRequestError:
            pass

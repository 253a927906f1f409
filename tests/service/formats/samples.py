"""Small files, and reading them into plain arrays."""

import io
import struct

import pyarrow as pa
import pyarrow.parquet as pq

from tilemul._contract.csr import Csr
from tilemul._contract.file_options import split_file_options
from tilemul._contract.sparse import to_scipy
from tilemul_workers._files.conversion import convert
from tilemul_workers._files.detect import read_matrix


def read(file, **options):
    buffer = file.encode() if isinstance(file, str) else file
    file_options, limits = split_file_options(options)
    return read_matrix(buffer, file_options, **{"max_bytes": 1 << 30} | limits)


def dense(file, dtype=None, **options):
    data = convert(read(file, **options).data, dtype)
    return to_scipy(data).toarray() if isinstance(data, Csr) else data


def saved(save, *arguments, **options):
    """The bytes that a library's `save(file, ...)` writes."""
    file = io.BytesIO()
    save(file, *arguments, **options)
    return file.getvalue()


def parquet(columns, **options):
    return saved(lambda file: pq.write_table(pa.table(columns), file, **options))


def vecs(matrix):
    return b"".join(struct.pack("<i", len(row)) + row.tobytes() for row in matrix)


def fbin(matrix):
    return struct.pack("<2I", *matrix.shape) + matrix.tobytes()

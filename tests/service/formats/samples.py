"""Small files, and reading them into plain arrays."""

import io
import struct
import zipfile

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq

from tilemul._contract.csr import Csr
from tilemul._contract.file_options import split_file_options
from tilemul._contract.sparse import to_scipy
from tilemul_workers._files.conversion import convert
from tilemul_workers._files.detect import read_matrix

SPARK = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)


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


def ipc(columns, **options):
    return saved(lambda file: pyarrow.feather.write_feather(pa.table(columns), file, **options))


def ipc_stream(columns):
    def save(file):
        with pa.ipc.new_stream(file, (table := pa.table(columns)).schema) as writer:
            writer.write_table(table, max_chunksize=1)

    return saved(save)


def zipped(members):
    def save(file):
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members.items():
                archive.writestr(name, content)

    return saved(save)


def spark(*vectors):
    return pa.array(
        [dict(zip(("type", "size", "indices", "values"), x, strict=True)) for x in vectors], SPARK
    )


def vecs(matrix):
    return b"".join(struct.pack("<i", len(row)) + row.tobytes() for row in matrix)


def fbin(matrix):
    return struct.pack("<2I", *matrix.shape) + matrix.tobytes()

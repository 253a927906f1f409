"""Matrix Market: coordinate files become sparse, and array files dense.

SciPy's reader takes `1,5` for 1, ignores surplus columns, and allocates whatever a header claims.
So the structure is read here, and the numbers by NumPy.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np

from tilemul._contract.convert import convert
from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import DTYPES, Array, DType, is_float
from tilemul._contract.errors import BadFileError, InvalidRequestError
from tilemul._contract.raw import Buffer, blocks, checked_shape
from tilemul._contract.sparse import csr_from_entries
from tilemul_workers._files.dialect import SPACES, Dialect
from tilemul_workers._files.reading import Reading
from tilemul_workers._files.text import Block, Line, Skipped, Text, content
from tilemul_workers._operands.operand import Operand

_BANNER = re.compile(r"%\s?Matrix\s?Market", re.IGNORECASE)
_COMMENT = re.compile("%|#")
_DIALECT = Dialect(SPACES)
_FIELDS = {
    "real": DTYPES["float64"],
    "float": DTYPES["float64"],
    "double": DTYPES["float64"],
    "pattern": DTYPES["float64"],
    "integer": DTYPES["int64"],
    "unsigned-integer": DTYPES["uint64"],
}
_MIRROR_SIGNS = {"general": 0, "symmetric": 1, "hermitian": 1, "skew-symmetric": -1}
_BANNER_WORDS = (["matrix"], ["coordinate", "array"], list(_FIELDS), list(_MIRROR_SIGNS))
_WRITTEN_ENTRIES = 1 << 16


@dataclass(frozen=True)
class _Header:
    sparse: bool
    pattern: bool
    dtype: DType
    mirror_sign: int  # 0 where every entry is given
    shape: tuple[int, int]
    entries: int
    last_line: int

    @property
    def record(self) -> DType:
        coordinates = [("row", np.int32), ("col", np.int32)] if self.sparse else []
        return np.dtype([*coordinates, ("value", self.dtype)])


def recognises(text: Text) -> bool:
    return bool(_BANNER.search(text.head))


def read(buffer: Buffer, reading: Reading) -> Operand:
    reading.expect_no_name()
    text = Text(buffer, check_wanted=reading.check_wanted)
    header = _header(text)
    count = header.entries * (2 if header.mirror_sign else 1)
    reading.admit(count * header.record.itemsize, f"the {count:,} entries that the file claims")
    if header.sparse:
        reading.admit_sparse(count)
    entries = np.frombuffer(reading.collect(_records(text, header), "the matrix"), header.record)
    data = _sparse(entries, header) if header.sparse else _dense(entries["value"], header, reading)
    return Operand(data)


def write(file: IO[bytes], matrix: Array | Csr) -> None:
    """A general coordinate file for a sparse matrix, and an array file for a dense one."""
    field = (
        "real" if is_float(matrix.dtype) else "unsigned-integer" if matrix.dtype == np.uint64 else "integer"
    )
    if isinstance(matrix, Csr):
        layout, sizes, values = "coordinate", (*matrix.shape, len(matrix.data)), matrix.data
    else:
        values = (matrix.reshape(-1, 1) if matrix.ndim < 2 else matrix).T
        layout, sizes = "array", values.shape[::-1]
    file.write(f"%%MatrixMarket matrix {layout} {field} general\n{' '.join(map(str, sizes))}\n".encode())
    done = 0
    for block in blocks(values.shape, _WRITTEN_ENTRIES):
        columns = [values[block].ravel().astype(_FIELDS[field])]
        if isinstance(matrix, Csr):
            positions = np.arange(done, done + len(columns[0]))
            columns[:0] = [np.searchsorted(matrix.indptr, positions, "right"), matrix.indices[block] + 1]
            done += len(positions)
        entries = zip(*(column.tolist() for column in columns), strict=True)
        file.write("".join(" ".join(map(repr, entry)) + "\n" for entry in entries).encode())


def _header(text: Text) -> _Header:
    banner = next((line for line in text.lines() if _BANNER.search(line.text)), None)
    if banner is None:
        raise BadFileError("the Matrix Market banner is broken over two lines")
    words = _BANNER.split(banner.text, 1)[1].lower().split()
    if words[2:3] == ["complex"]:
        raise banner.error(
            "complex numbers are not supported; multiply the real and imaginary parts separately"
        )
    for word, known in zip([*words, "", "", "", ""], _BANNER_WORDS, strict=False):
        if word not in known:
            raise banner.error(
                f"the Matrix Market banner has {word[:40]!r} where it needs {' or '.join(known)}"
            )
    sparse, pattern, mirror_sign = words[1] == "coordinate", words[2] == "pattern", _MIRROR_SIGNS[words[3]]
    if pattern and not sparse:
        raise banner.error("an array file needs values, so it cannot be a pattern")

    line = next(
        (line for line in content(text.lines(), _COMMENT, Skipped()) if line.number != banner.number), None
    )
    if line is None:
        raise BadFileError("the Matrix Market file is truncated: it ends before the line of sizes")
    names = ("rows", "columns", "entries")[: 3 if sparse else 2]
    sizes = [_DIALECT.number(cell, line) for cell in _cells(line)]
    whole = [int(size) for size in sizes if size is not None and size >= 0 and size.is_integer()]
    if not len(whole) == len(sizes) == len(names):
        raise line.error(f"expected the numbers of {', '.join(names)}; found {line.text[:60]!r}")
    rows, columns = checked_shape(whole[:2], f"line {line.number}: the file")
    if mirror_sign and rows != columns:
        raise line.error(f"a {words[3]} matrix must be square, but this one is {rows} x {columns}")
    if sparse and max(rows, columns) >= 2**31:
        raise line.error(
            f"the file claims {rows:,} x {columns:,}; a sparse matrix's sizes must be below 2**31"
        )
    dense_entries = rows * (rows + mirror_sign) // 2 if mirror_sign else rows * columns
    entries = whole[2] if sparse else dense_entries
    return _Header(sparse, pattern, _FIELDS[words[2]], mirror_sign, (rows, columns), entries, line.number)


def _cells(line: Line) -> list[str]:
    return line.text.partition("%")[0].split()


def _lines(block: Block) -> list[Line]:
    return list(content(block.lines(), _COMMENT, Skipped()))


def _records(text: Text, header: _Header) -> Iterator[bytes]:
    count, width = 0, 2 * header.sparse + (not header.pattern)
    for block in text.blocks(after=header.last_line):
        rows = _DIALECT.parse(list(filter(None, block.text.split("\n"))), width, {})
        if (
            rows is None
            and (rows := _DIALECT.parse([line.text for line in _lines(block)], width, {})) is None
        ):
            rows = np.array([_numbers(line, width) for line in _lines(block)], object).reshape(-1, width)
        if count + len(rows) > header.entries:
            surplus = _lines(block)[header.entries - count]
            raise surplus.error(f"this entry is beyond the {header.entries:,} declared")
        count += len(rows)
        records = np.empty(len(rows), header.record)
        if header.sparse:
            records["row"], records["col"] = (_indices(rows, axis, header, block) for axis in (0, 1))
        records["value"] = 1 if header.pattern else _values(rows[:, -1], header, block)
        if header.sparse and header.mirror_sign < 0:
            on_diagonal = (records["row"] == records["col"]) & (records["value"] != 0)
            _refuse_any(on_diagonal, block, "a skew-symmetric matrix has only zeros on its diagonal")
        yield records.tobytes()
    if count < header.entries:
        raise BadFileError(
            f"the Matrix Market file is truncated: it declares {header.entries:,} entries, and has {count:,}"
        )


def _numbers(line: Line, width: int) -> list[float]:
    values = []
    for cell in _cells(line):
        if "," in cell or (value := _DIALECT.number(cell, line)) is None:
            raise line.error(f"{cell[:40]!r} is not a number")
        values.append(value)
    if len(values) != width:
        raise line.error(f"an entry of this file needs {width} number(s), and this has {len(values)}")
    return values


def _indices(rows: Array, axis: int, header: _Header, block: Block) -> Array:
    indices, size = rows[:, axis].astype(np.float64), header.shape[axis]
    fits = (indices >= 1) & (indices <= size) & (indices == np.trunc(indices))
    _refuse_any(~fits, block, f"the {('row', 'column')[axis]} must be a whole number from 1 to {size}")
    return indices - 1


def _values(numbers: Array, header: _Header, block: Block) -> Array:
    try:
        values = convert(numbers, header.dtype)
    except InvalidRequestError:
        for index, line in enumerate(_lines(block)):
            try:
                convert(numbers[index : index + 1], header.dtype)
            except InvalidRequestError:
                raise line.error(f"the banner says integer, but {header.dtype} cannot hold this") from None
        raise
    if header.mirror_sign < 0 and not is_float(header.dtype):
        # Negation wraps for the least signed integer, and for all unsigned ones but zero.
        wraps = values != 0 if header.dtype.kind == "u" else values == np.iinfo(header.dtype).min
        _refuse_any(wraps, block, f"{header.dtype} cannot hold the negative of this value")
    return values


def _refuse_any(faults: Array, block: Block, cause: str) -> None:
    if faults.any():
        line = _lines(block)[int(faults.argmax())]
        raise line.error(f"{cause}; found {line.text.strip()[:60]!r}")


def _mirrored(values: Array, header: _Header) -> Array:
    return -values if header.mirror_sign < 0 else values


def _sparse(entries: Array, header: _Header) -> Csr:
    row, col, values = entries["row"], entries["col"], entries["value"]
    if header.mirror_sign:
        _refuse_both_halves(row, col, header.shape[0])
        off = row != col
        row, col = np.concatenate([row, col[off]]), np.concatenate([col, row[off]])
        values = np.concatenate([values, _mirrored(values[off], header)])
    return csr_from_entries(values, row, col, header.shape, "matrix")


def _refuse_both_halves(row: Array, col: Array, size: int) -> None:
    """Refuses a pair that the file gives on both sides of the diagonal, which mirroring would double."""
    above, below = row < col, row > col
    if above.any() and below.any():
        twice = np.intersect1d(
            row[below] * np.int64(size) + col[below], col[above] * np.int64(size) + row[above]
        )
        if twice.size:
            i, j = (index + 1 for index in divmod(int(twice[0]), size))
            raise BadFileError(
                f"the file has both entries ({i}, {j}) and ({j}, {i}), though by its banner one implies "
                "the other; keep one triangle, or write general in the banner"
            )


def _dense(values: Array, header: _Header, reading: Reading) -> Array:
    if not header.mirror_sign:
        return values.reshape(header.shape[::-1]).T
    matrix, start = reading.scratch.empty(header.shape, header.dtype), 0
    np.fill_diagonal(matrix, 0)
    for column in range(len(matrix)):
        top = column + (header.mirror_sign < 0)
        part = values[start : start + len(matrix) - top]
        matrix[top:, column], matrix[column, top:] = part, _mirrored(part, header)
        start += len(part)
    return matrix

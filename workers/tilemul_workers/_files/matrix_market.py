"""Matrix Market: coordinate files become sparse, and array files dense.

SciPy's reader takes `1,5` for 1, ignores surplus columns, and allocates whatever a header claims.
So the structure is read here, and the numbers by PyArrow.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tilemul._contract.convert import convert
from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import DTYPES, Array, DType
from tilemul._contract.errors import BadFileError, InvalidRequestError
from tilemul._contract.raw import Buffer, checked_shape
from tilemul._contract.sparse import csr_from_entries
from tilemul_workers._files.dialect import SPACES, Dialect
from tilemul_workers._files.reading import Reading
from tilemul_workers._files.text import Line, Text, content
from tilemul_workers._operands.operand import Operand

BANNER = re.compile(r"% ?Matrix ?Market", re.IGNORECASE)
_COMMENT, _DIALECT = re.compile("%|#"), Dialect(SPACES)
_FIELDS = dict.fromkeys(("real", "float", "double", "pattern"), DTYPES["float64"])
_FIELDS |= {"integer": DTYPES["int64"], "unsigned-integer": DTYPES["uint64"]}
_MIRROR_SIGNS = {"general": 0, "symmetric": 1, "hermitian": 1, "skew-symmetric": -1}
_BANNER_WORDS = (["matrix"], ["coordinate", "array"], list(_FIELDS), list(_MIRROR_SIGNS))


class _Header(NamedTuple):
    width: int  # the numbers on each line: 1 for an array, 2 for a pattern, and otherwise 3
    record: DType
    mirror_sign: int  # 0 where every entry is given
    shape: tuple[int, int]
    entries: int
    last_line: int


def read(buffer: Buffer, reading: Reading) -> Operand:
    reading.expect_no_name()
    header = _header(text := Text(buffer, reading))
    count, is_sparse = header.entries * (2 if header.mirror_sign else 1), header.width > 1
    reading.admit(count * header.record.itemsize, f"the {count:,} entries that the file claims")
    reading.admit_sparse(count * is_sparse)
    found = np.frombuffer(reading.collect(_records(text, header), "the matrix"), header.record)
    if len(found) < header.entries:
        raise BadFileError(f"the file is cut: it declares {header.entries:,} entries, and has {len(found):,}")
    return Operand(_sparse(found, header) if is_sparse else _dense(found["value"], header, reading))


def _header(text: Text) -> _Header:
    banner = next((line for line in text.lines() if BANNER.search(line.text)), Line(1, ""))
    words = BANNER.split(banner.text, 1)[-1].lower().split()
    if words[2:3] == ["complex"]:
        raise banner.error("complex numbers are not supported; multiply their two parts separately")
    for word, known in zip([*words, "", "", "", ""], _BANNER_WORDS, strict=False):
        if word not in known:
            raise banner.error(f"the banner has {word[:40]!r} where it needs {' or '.join(known)}")
    sparse, pattern, mirror_sign = words[1] == "coordinate", words[2] == "pattern", _MIRROR_SIGNS[words[3]]
    if pattern and not sparse:
        raise banner.error("an array file needs values, so it cannot be a pattern")
    if (line := next((line for line in content(text.lines(), _COMMENT) if line != banner), None)) is None:
        raise BadFileError("the Matrix Market file is truncated: it ends before the line of sizes")
    names = ("rows", "columns", "entries")[: 3 if sparse else 2]
    sizes = [_DIALECT.number(cell, line) for cell in line.text.partition("%")[0].split()]
    whole = [int(size) for size in sizes if size is not None and size >= 0 and size.is_integer()]
    if not len(whole) == len(sizes) == len(names):
        raise line.error(f"expected the numbers of {', '.join(names)}; found {line.text[:60]!r}")
    rows, columns = checked_shape(whole[:2], f"line {line.number}: the file")
    if mirror_sign and rows != columns:
        raise line.error(f"a {words[3]} matrix must be square, but this one is {rows} x {columns}")
    if sparse and max(rows, columns) >= 2**31:
        raise line.error(f"the file claims {rows:,} x {columns:,}; sparse sizes must be below 2**31")
    entries = whole[2] if sparse else rows * (rows + mirror_sign) // 2 if mirror_sign else rows * columns
    record = np.dtype([("row", np.int32), ("column", np.int32)] * sparse + [("value", _FIELDS[words[2]])])
    return _Header(2 * sparse + (not pattern), record, mirror_sign, (rows, columns), entries, line.number)


def _records(text: Text, header: _Header) -> Iterator[bytes]:
    def refuse(faults: Array, cause: str) -> None:
        for line in (list(content(block.lines(), _COMMENT))[at] for at in np.flatnonzero(faults)):
            raise line.error(f"{cause}; found {line.text.strip()[:60]!r}")

    count, width, dtype = 0, header.width, header.record["value"]
    for block in text.blocks(after=header.last_line):
        found = _DIALECT.parse(list(filter(None, block.text.split("\n"))), width, np.arange(width))
        numbers = (number for line in content(block.lines(), _COMMENT) for number in _numbers(line, width))
        rows = found[0] if found else np.fromiter(numbers, object).reshape(-1, width)
        records, at = np.ones(len(rows), header.record), np.arange(count, count := count + len(rows))
        refuse(at >= header.entries, f"this entry is beyond the {header.entries:,} declared")
        for axis, name in enumerate(("row", "column") if width > 1 else ()):
            at, size = rows[:, axis].astype(np.float64), header.shape[axis]
            refuse((at < 1) | (at != at.clip(0, size).round()), f"the {name} must be whole, from 1 to {size}")
            records[name] = at - 1
        try:
            values = records["value"] = records["value"] if width == 2 else convert(rows[:, -1], dtype)
        except InvalidRequestError as error:  # it says "at [row]"
            faulty = int(re.findall(r" at \[(\d+)]", str(error))[0])
            refuse(np.arange(len(rows)) == faulty, f"the banner says integer, but {dtype} cannot hold this")
        if header.mirror_sign < 0:  # negation wraps for the least signed integer, and for unsigned ones
            refuse((values != 0) & (np.sign(-values) == np.sign(values)), f"{dtype} lacks its negative")
            is_diagonal = width > 1 and records["row"] == records["column"]
            refuse((values != 0) & is_diagonal, "a skew-symmetric matrix has only zeros on its diagonal")
        yield records.tobytes()


def _numbers(line: Line, width: int) -> Iterator[float]:
    if len(cells := line.text.partition("%")[0].split()) != width:
        raise line.error(f"an entry of this file needs {width} number(s), and this has {len(cells)}")
    for cell in cells:
        if "," in cell or (value := _DIALECT.number(cell, line)) is None:
            raise line.error(f"{cell[:40]!r} is not a number")
        yield value


def _sparse(entries: Array, header: _Header) -> Csr:
    row, col, values, size = entries["row"], entries["column"], entries["value"], np.int64(header.shape[0])
    if header.mirror_sign:
        above, below, off = row < col, row > col, row != col
        halves = row[below] * size + col[below], col[above] * size + row[above]
        if all(map(len, halves)) and len(twice := np.intersect1d(*halves)):  # mirroring would double these
            i, j = (index + 1 for index in divmod(twice[0], size))
            raise BadFileError(
                f"the file has both entries ({i}, {j}) and ({j}, {i}), though by its banner one implies "
                "the other; keep one triangle, or write general in the banner"
            )
        row, col = np.concatenate([row, col[off]]), np.concatenate([col, row[off]])
        values = np.concatenate([values, -values[off] if header.mirror_sign < 0 else values[off]])
    return csr_from_entries(values, row, col, header.shape, "matrix")


def _dense(values: Array, header: _Header, reading: Reading) -> Array:
    if not header.mirror_sign:
        return values.reshape(header.shape[::-1]).T
    matrix, is_skew = reading.scratch.empty(header.shape, values.dtype), header.mirror_sign < 0
    np.fill_diagonal(matrix, 0)
    for column in range(len(matrix)):
        part, values = np.split(values, [len(matrix) - (top := column + is_skew)])
        matrix[top:, column], matrix[column, top:] = part, -part if is_skew else part
    return matrix

"""The one rule for which columns of a table are its ids, its vectors and its metadata.

Every reader of a table asks `choose`, and yields `Rows`. A matrix is their vectors, one under another.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tilemul._contract.dtypes import Array
from tilemul._contract.errors import BadFileError, InvalidRequestError
from tilemul_workers._files.reading import Reading

# The kinds of column. Any other kind says why a column that could be data cannot be read.
NUMBERS, VECTORS, LABELS = "holds numbers", "holds vectors", "holds text or times"
ID_NAME = re.compile(r"_?ids?", re.IGNORECASE)
_KEY_NAME = re.compile(r"(?i:(.*[\W_])?ids?|index|idx)|.*[a-z]I[dD]")  # its numbers name things
_NO_NAME = re.compile(r"(__index_level_\d+__)?")  # pandas' name for its index outlives pandas' metadata
_NUMBER_AS_TEXT = re.compile(r"\s*(\[\s*[-+]?\.?\d.*|[-+]?\.?\d[\d.,]*(e[-+]?\d+)?\s*)", re.I | re.S)


class Rows(NamedTuple):
    """Consecutive rows of a table. Only those for a collection have ids or metadata."""

    vectors: Array
    ids: list[Any] | None = None
    metadata: list[dict[str, Any]] | None = None
    typed: bool = True  # as for an `Operand`
    names: Sequence[str] = ()  # of the columns that the vectors come from


class Roles(NamedTuple):
    """What the columns are for, by their positions."""

    others: set[int]  # all but those that make the vectors
    names: list[str]  # of those that do
    ids: int | None
    metadata: list[int]


def choose(names: Sequence[str], kinds: Mapping[int, str], reading: Reading, index: int | None) -> Roles:
    """Gives each column its role. One without a kind holds numbers, and `index` labels the rows."""
    at, tensor = {name: n for n, name in enumerate(names) if name}, reading.options.tensor
    if missing := [name for name in reading.named if name not in at]:
        raise InvalidRequestError(f"the file has no column {missing[0][:60]!r}; it has {_listed(list(at))}")
    taken = {n for name, n in at.items() if name in reading.named or _NO_NAME.fullmatch(name)}
    lists = {names[n]: n for n, kind in kinds.items() if kind == VECTORS and n not in taken}
    numbers = (name for name, n in at.items() if kinds.get(n, NUMBERS) == NUMBERS and n not in taken)
    if pool := lists if tensor is None else at:
        name = reading.options.pick(list(pool))
        if (kind := kinds.get(pool[name], NUMBERS)) not in (NUMBERS, VECTORS):
            raise InvalidRequestError(f"the column {name[:60]!r} {kind}, not numbers or lists of numbers")
        others = set(range(len(names))) - {pool[name]}
    elif reading.may_lack_vectors and all(names) and not _numbered(list(numbers)):
        others = set(range(len(names)))
    else:
        reading.expect_no_name()
        others = _others(names, kinds, taken, reading)
    own = [name for n, name in enumerate(names) if n not in others]
    if not reading.for_collection:
        if tensor is None and (skipped := [names[n] or n + 1 for n in sorted(others)]):
            reading.notes.append(f"skipped the column{'s' * (len(skipped) > 1)} {_listed(skipped)}")
        return Roles(others, own, None, [])
    candidates = [reading.id_column or "id", *filter(ID_NAME.fullmatch, at)]
    ids = next((at[name] for name in candidates if at.get(name) in others), index)
    ids = None if reading.id_column == "" else ids
    rest = [n for n in sorted(others - {ids}) if not _NO_NAME.fullmatch(names[n])]
    if any(at[names[n]] != n for n in rest):
        raise BadFileError("the file holds two columns of the same name")
    return Roles(others, own, ids, [at[name] for name in dict.fromkeys(reading.metadata_columns)] or rest)


def _numbered(names: Sequence[str]) -> set[str]:
    """Those of the names that belong to a series, as e0 and e1 do. A year and a price make no vector."""
    counts = Counter(name.rstrip("0123456789") for name in names if name)
    return {name for name in names if name and counts[name.rstrip("0123456789")] > 1}


def _others(names: Sequence[str], kinds: Mapping[int, str], taken: set[int], reading: Reading) -> set[int]:
    """The columns to leave out, where each of the others holds one number of every vector."""
    may_skip, is_load = reading.options.index_column is not False, reading.for_collection
    keys = {n for n, name in enumerate(names) if name and may_skip and _KEY_NAME.fullmatch(name)}
    others = taken | {n for n, kind in kinds.items() if kind != NUMBERS}
    advice = "name it with --metadata-column" if is_load else "pick another with `tensor`"
    for n in sorted(n for n in others - taken - keys if kinds[n] != LABELS):
        raise BadFileError(f"the column {names[n][:60]!r} {kinds[n]}; make it numbers, drop it, or {advice}")
    others |= keys if is_load or len(others | keys) < len(names) else set()
    if len(others) == len(names):
        raise BadFileError(f"the file has no column of numbers, or of lists of them, among {_listed(names)}")
    own = [name for n, name in enumerate(names) if n not in others] if is_load and may_skip else []
    if (series := _numbered(own)) and (odd := [name for name in own if name not in series]):
        raise BadFileError(f"the column {odd[0][:60]!r} may be metadata; {advice}, or give --no-index-column")
    return others


def kind_of_text(sample: Iterable[object]) -> str:
    """The kind of a column of text that begins with these cells."""
    numbers = [_NUMBER_AS_TEXT.fullmatch(str(cell)[:100]) is not None for cell in sample if cell]
    return "holds numbers as text" if 2 * sum(numbers) > len(numbers) else LABELS


def checked(batches: Iterable[Rows], reading: Reading) -> Iterator[Rows]:
    """The batches that have rows, if they fit together and within the limit. Without any, an empty one."""
    first, done = None, 0
    for rows in batches:
        reading.check_wanted()
        first = first if first and done else rows
        if len(rows.vectors):
            if (form := _form(rows)) != _form(first) or rows.names != first.names:
                raise BadFileError(f"row index {done} has {form}, unlike those above it: {_form(first)}")
            reading.admit((done := done + len(rows.vectors)) * rows.vectors[0].nbytes, "the matrix")
            yield rows
    if first and not done:
        yield first


def _form(rows: Rows) -> str:
    numbers = f"{rows.vectors.shape[1]} {rows.vectors.dtype if rows.typed else 'untyped'} numbers"
    return f"{'an id and ' * (rows.ids is not None)}{numbers} in {_listed(rows.names)}"


def _listed(names: Sequence[str | int]) -> str:
    shown = ", ".join(repr(name)[:60] for name in names[:10]) or "none"
    return f"{shown} and {len(names) - 10:,} more" if len(names) > 10 else shown

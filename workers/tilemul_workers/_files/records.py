"""Tables that come as Python values: JSON's records, and arrays by name that have ids beside them.

PyArrow's JSON reader would change what they hold: it makes a time of text that looks like one, and a float
of an id above 2**63, and it refuses a field whose type varies.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tilemul._contract.collections import LISTS, items
from tilemul._contract.errors import BadFileError
from tilemul_workers._files.columns import ID_NAME, NUMBERS, VECTORS, Rows, choose, kind_of_text
from tilemul_workers._files.json_values import matrix_rows
from tilemul_workers._files.reading import Reading

_SEQUENCES, _MATRICES = (*LISTS, np.ndarray), "holds lists of lists"
_SAMPLED_ROWS, _BATCH_NUMBERS = 64, 1 << 15


def from_records(values: Iterable[Any], reading: Reading) -> Iterator[Rows]:
    """The rows of a table that has an object, or a bare vector, for each. The first few show its columns."""
    records = (value if isinstance(value, Mapping) else {"": value} for value in values)
    sample = list(itertools.islice(records, _SAMPLED_ROWS))
    kinds = {name: _kind([r.get(name) for r in sample]) for name in {n: 0 for r in sample for n in r}}
    roles = choose(names := list(kinds), dict(enumerate(kinds.values())), reading, None)
    id_name, first = None if roles.ids is None else names[roles.ids], [*roles.names, ""][0]
    is_list, own, named = kinds.get(first) == VECTORS, {id_name, *roles.names}, reading.metadata_columns
    example: Any = next((x for r in sample if isinstance(x := r.get(first), _SEQUENCES) == is_list), None)
    width, typed = len(example if is_list else roles.names), not roles.names or hasattr(example, "dtype")
    rest, done = itertools.chain(sample, records), 0
    while batch := list(itertools.islice(rest, _BATCH_NUMBERS // (width + 8) + 1)):
        lists = [r.get(first) if is_list else [r.get(name) for name in roles.names] for r in batch]
        vectors = np.array(lists) if typed else matrix_rows(lists, width, done, first * is_list or "matrix")
        metadata = [{n: r[n] for n in r if (n in named if named else n not in own)} for r in batch]
        ids = [record.get(id_name) for record in batch] if id_name else None
        yield Rows(vectors, ids, metadata, typed, roles.names)
        done += len(batch)


def from_arrays(names: Sequence[str], read: Callable[[str], Any], reading: Reading) -> Iterator[Rows] | None:
    """The rows, if these arrays are the columns of a table: one holds ids, or an option names columns."""
    has_ids, tensor = len(names) > 1 and any(map(ID_NAME.fullmatch, names)), reading.options.tensor
    if not (has_ids or reading.named) or (tensor and not reading.for_collection):
        return None
    arrays = {n: x for n in names if isinstance(x := read(n), _SEQUENCES) and getattr(x, "shape", 1) != ()}
    lengths = {name: len(array) for name, array in arrays.items()}
    count = lengths.get(tensor or next((n for n in arrays if _kind([arrays[n]]) == _MATRICES), ""))
    for name in [n for n in arrays if count not in (None, lengths[n]) and not ID_NAME.fullmatch(n)]:
        reading.notes.append(f"skipped {name[:60]!r}, which has {len(arrays.pop(name)):,} rows")
    if len({lengths[name] for name in arrays}) > 1:
        raise BadFileError(f"the arrays must have as many rows each, and they have {str(lengths)[:300]}")
    rows = zip(*map(items, arrays.values()), strict=True)
    return from_records((dict(zip(arrays, row, strict=True)) for row in rows), reading)


def _kind(values: list[Any]) -> str:
    """The kind of a column that begins with these values. If one is data, the others must be."""
    if lists := [x for x in values if isinstance(x, _SEQUENCES)]:
        inner = _kind([item for x in lists for item in itertools.islice(items(x), 4)])
        return {NUMBERS: VECTORS, VECTORS: _MATRICES}.get(inner, inner)
    if any(isinstance(x, Mapping) for x in values):
        return "holds objects"
    return NUMBERS if any(np.asarray(x).dtype.kind in "biufV" for x in values) else kind_of_text(values)

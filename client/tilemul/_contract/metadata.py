"""The one rule for how a value becomes metadata, whether it comes in a dict, a frame, Arrow or JSON.

    time, date, duration    ISO 8601 text, to the nanosecond
    Decimal                 its text, or an integer if it has neither point nor exponent
    float32, float16        the number that it prints as
    NaN, NaT, pd.NA         missing: a field is left out, and an item of a list is null
    a table's null          missing too

`tilemul_workers._collections.keys` has the rule for how these compare. A value that has no form in JSON is a
`ValueError`. pandas and PyArrow are used only on their own values, so the SDK needs neither.
"""

import dataclasses
import datetime
import enum
import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, KeysView, Mapping, Sequence, Set, ValuesView
from decimal import Decimal
from typing import Any

import numpy as np
import pydantic
import pydantic_core

from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.long_json import LongList

_AS_THEY_ARE = frozenset({str, int, float, bool, type(None)})
_MOST_LEVELS = 100  # more than metadata or a filter may have; it ends a value that holds itself
_MOST_PLAIN_VALUES = 1 << 18  # on one level
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_MICROSECOND = datetime.timedelta(microseconds=1)


def metadata_value(value: Any) -> Any:
    """A Python value as JSON has it. None if it is missing."""
    return _or_null(_converted(value, 0, is_filter=False))


def filter_value(value: Any) -> Any:
    """A filter as JSON has it. A missing value stays, as NaN, since a filter without it would match more."""
    return _converted(value, 0, is_filter=True)


def is_plain(rows: list[Any], levels: int) -> bool:
    """True if these are dicts of only JSON's own types, within so many levels. False if they are huge."""
    if set(map(type, rows)) != {dict}:
        return False
    inner: Iterable[Any] = map(dict.values, rows)
    for _ in range(levels):
        values = list(itertools.islice(itertools.chain.from_iterable(inner), _MOST_PLAIN_VALUES))
        kinds = set(map(type, values)) - _AS_THEY_ARE
        if len(values) == _MOST_PLAIN_VALUES or kinds - {list, dict}:
            return False
        if not kinds:
            return True
        inner = [x.values() if type(x) is dict else x for x in values if type(x) in kinds]
    return False


def _is_missing(converted: Any) -> bool:
    return type(converted) is float and math.isnan(converted)


def _or_null(converted: Any) -> Any:
    return None if _is_missing(converted) else converted


def _converted(value: Any, level: int, *, is_filter: bool) -> Any:
    """The value in JSON's types, with NaN if it is missing."""
    if type(value) in _AS_THEY_ARE:
        return value
    if level > _MOST_LEVELS:
        raise ValueError("it nests too deep, or holds itself")
    kind: type = type(value)
    if (form := _form_of(kind)) is dict:
        fields = {_name(name): _converted(x, level + 1, is_filter=is_filter) for name, x in value.items()}
        return fields if is_filter else {name: x for name, x in fields.items() if not _is_missing(x)}
    if form is list:
        items = [
            x if type(x) in _AS_THEY_ARE else _converted(x, level + 1, is_filter=is_filter) for x in value
        ]
        return items if is_filter else list(map(_or_null, items))
    if is_filter and isinstance(value, Decimal) and value.is_finite():
        return {"$decimal": str(value)}
    return _converted(form(value), level + 1, is_filter=is_filter)


def _name(name: Any) -> str:
    if type(name) is str:
        return name
    [text] = pydantic_core.to_jsonable_python({name: 0}, fallback=metadata_value)
    return str(text)


@functools.lru_cache(256)
def _form_of(kind: type) -> Callable[[Any], Any]:
    """The function that takes a value of this type one step towards JSON's types."""
    return next((form for base, form in _FORMS if issubclass(kind, base)), _foreign)


def _foreign(value: Any) -> Any:
    pandas = sys.modules.get("pandas")
    if pandas and value is pandas.NA:
        return math.nan
    if pandas and isinstance(value, pandas.Series | pandas.Index):
        return list(value.array)
    if _is_a(value, "pyarrow", "Array", "ChunkedArray"):
        return arrow_values(value)
    if _is_a(value, "pyarrow", "Scalar"):
        return arrow_values(sys.modules["pyarrow"].repeat(value, 1))[0] if value.is_valid else math.nan
    if hasattr(value, "tolist"):
        return value.tolist()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return pydantic_core.to_jsonable_python(value, fallback=_refuse)


def _refuse(value: Any) -> None:
    raise ValueError(f"{type(value).__name__} is not a JSON value")


def _is_a(value: Any, module: str, *names: str) -> bool:
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for name in names)


def as_printed(number: "np.floating[Any]") -> float:
    """The shortest decimal that reads back as this number in its own type: 4.7 for a float32's 4.7."""
    return float(np.format_float_scientific(number))


def _decimal(number: Decimal) -> str | int | float:
    if not number.is_finite():
        return math.nan if number.is_nan() else float(number)
    return int(number) if number.as_tuple().exponent == 0 else str(number)


def _time_text(time: datetime.datetime | datetime.time, nanoseconds: int = 0) -> str:
    """A time in ISO 8601. `nanoseconds` are those beyond its microseconds."""
    kind: Any = datetime.datetime if isinstance(time, datetime.datetime) else datetime.time
    text: str = kind.isoformat(time, timespec="microseconds" if nanoseconds else "auto")
    if nanoseconds:
        end = text.index(".") + 7
        text = f"{text[:end]}{nanoseconds:03}{text[end:]}"
    return text.replace("+00:00", "Z") if text.endswith("+00:00") else text


def _duration_text(nanoseconds: int) -> str:
    """A duration in ISO 8601, where a year is 365 days."""
    seconds, fraction = divmod(abs(nanoseconds), 10**9)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    years, days = divmod(days, 365)
    date = "".join(f"{count}{unit}" for count, unit in ((years, "Y"), (days, "D")) if count)
    time = "".join(f"{count}{unit}" for count, unit in ((hours, "H"), (minutes, "M")) if count)
    if seconds or fraction or not nanoseconds:
        time += f"{seconds}.{fraction:09}".rstrip("0").rstrip(".") + "S"
    return f"{'-' * (nanoseconds < 0)}P{date}{'T' * bool(time)}{time}"


def _time(time: datetime.datetime | datetime.time) -> str | float:
    nanoseconds = getattr(time, "nanosecond", 0)  # pandas has them, and for NaT they are NaN
    return math.nan if math.isnan(nanoseconds) else _time_text(time, nanoseconds)


def _timedelta(duration: datetime.timedelta) -> Any:
    if _is_a(duration, "pandas", "Timedelta"):
        return duration.to_timedelta64()  # type: ignore[attr-defined]
    return _duration_text(duration // _MICROSECOND * 1000)


def _datetime64(time: np.datetime64) -> Any:
    if np.isnat(time):
        return math.nan
    if np.datetime_data(time.dtype)[0] in ("ns", "ps", "fs", "as"):
        microseconds, rest = divmod(int(time.astype("datetime64[ns]").astype(np.int64)), 1000)
        return _time_text(datetime.datetime(1970, 1, 1) + microseconds * _MICROSECOND, rest)
    if isinstance(item := time.item(), int):
        raise ValueError(f"the time {time} is out of range")
    return item


def _timedelta64(duration: np.timedelta64) -> Any:
    if np.isnat(duration):
        return math.nan
    unit, step = np.datetime_data(duration.dtype)
    if unit in ("Y", "M", "generic"):
        raise ValueError(f"{duration!r} has no fixed length; give it in days")
    if unit in ("ps", "fs", "as"):
        return duration.astype("timedelta64[ns]")
    each = int(np.array(step, f"timedelta64[{unit}]").astype("timedelta64[ns]").astype(np.int64))
    return _duration_text(int(duration.astype(np.int64)) * each)


def _array(array: Any) -> Any:
    if array.dtype.kind in "mM" or array.dtype in (np.float16, np.float32):
        return list(array) if array.ndim else math.nan if array is np.ma.masked else array[()]
    return math.nan if array is np.ma.masked else array.tolist()


_FORMS: list[tuple[Any, Callable[[Any], Any]]] = [
    (Mapping, dict),
    (list | tuple | range | Set | KeysView | ValuesView | Iterator, list),
    (datetime.datetime | datetime.time, _time),
    (datetime.date, datetime.date.isoformat),
    (datetime.timedelta, _timedelta),
    (Decimal, _decimal),
    (np.float32 | np.float16, as_printed),
    (np.floating | float, float),
    (np.datetime64, _datetime64),
    (np.timedelta64, _timedelta64),
    (np.ndarray, _array),
    (enum.Enum, lambda member: member.value),
    (str, str.__str__),
    (bytes, bytes.decode),  # some writers leave text unmarked
    (LongList, lambda long: itertools.chain.from_iterable(long.batches())),
    (pydantic.BaseModel, lambda model: model.model_dump(by_alias=True)),
]


def table_rows(table: Any) -> Any:
    """A dict for each row of a data frame, or an Arrow table or batch. Other values are left as they are."""
    values_of: Callable[[Any], list[Any]]
    if _is_a(table, "pandas", "DataFrame"):
        names, values_of = list(table.columns), _series_values
        columns = [series for _, series in table.items()]
    elif _is_a(table, "pyarrow", "Table", "RecordBatch"):
        names, values_of, columns = table.schema.names, arrow_values, table.columns
    else:
        return table
    if len(set(names)) < len(names):
        raise InvalidRequestError("metadata has two columns of the same name; rename one")
    values = []
    for name, column in zip(names, columns, strict=True):
        try:
            values.append(values_of(column))
        except ValueError as error:
            raise InvalidRequestError(f"the column {str(name)[:60]!r} cannot be metadata: {error}") from None
    return _records(names, values, len(table))


def _records(names: Sequence[Any], columns: Sequence[Iterable[Any]], length: int) -> list[dict[str, Any]]:
    rows = zip(*columns, strict=True) if columns else [()] * length
    return [{name: x for name, x in zip(names, row, strict=True) if x is not None} for row in rows]


def _series_values(series: Any) -> list[Any]:
    if _is_a(series.dtype, "pandas", "ArrowDtype"):
        return arrow_values(series.array.__arrow_array__())
    if _is_a(series.dtype, "pandas", "CategoricalDtype"):
        categories = [*_series_values(series.cat.categories.to_series()), None]
        return [categories[code] for code in series.cat.codes.tolist()]
    is_narrow = series.dtype.kind == "f" and getattr(series.dtype, "itemsize", 8) < 8
    return list(map(metadata_value, series.array if is_narrow else series.tolist()))


def arrow_values(column: Any) -> list[Any]:
    """An Arrow array, chunked or not, as JSON has its values. A missing one is None."""
    import pyarrow as pa

    kind, types = column.type, pa.types
    if isinstance(column, pa.ChunkedArray):
        return [value for chunk in column.chunks for value in arrow_values(chunk)]
    if types.is_dictionary(kind):
        if kind.value_type == pa.string_view():  # as Polars writes it, and PyArrow cannot decode it
            column = pa.DictionaryArray.from_arrays(column.indices, column.dictionary.cast(pa.large_string()))
        return arrow_values(column.dictionary_decode())
    if isinstance(kind, pa.BaseExtensionType) and kind.extension_name not in ("arrow.uuid", "arrow.bool8"):
        return arrow_values(column.storage)
    if types.is_float32(kind) or types.is_float16(kind):
        return [_or_null(as_printed(number)) for number in column.to_numpy(zero_copy_only=False)]
    try:
        if types.is_timestamp(kind) or types.is_duration(kind) or types.is_time64(kind):
            values = _arrow_times(column)
        elif types.is_struct(kind):
            fields = [arrow_values(field) for field in column.flatten()]
            values = _records([field.name for field in kind], fields, len(column))
        elif types.is_map(kind):
            pairs = arrow_values(column.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
            values = [dict(x.values() for x in row or () if len(x) == 2) for row in pairs]
        elif hasattr(column, "value_lengths"):  # lists of every layout
            items = iter(arrow_values(column.flatten()))
            values = [list(itertools.islice(items, n or 0)) for n in column.value_lengths().to_pylist()]
        else:
            values = column.to_pylist()
            return values if types.is_integer(kind) or kind == pa.string() else [*map(metadata_value, values)]
    except OverflowError:
        raise ValueError("it holds a time out of range") from None
    except UnicodeDecodeError:
        raise ValueError("it holds bytes that are not text") from None
    return [
        x if is_valid else None for x, is_valid in zip(values, column.is_valid().to_pylist(), strict=True)
    ]


def _arrow_times(column: Any) -> list[Any]:
    """Times or durations as text. PyArrow alone gives no Python value that has nanoseconds."""
    import pyarrow as pa

    kind = column.type
    counts = [(count or 0) * _NANOSECONDS[kind.unit] for count in column.view(pa.int64()).to_pylist()]
    if pa.types.is_duration(kind):
        return list(map(_duration_text, counts))
    coarse = pa.timestamp("us", kind.tz) if pa.types.is_timestamp(kind) else pa.time64("us")
    times = pa.array([count // 1000 for count in counts], pa.int64()).view(coarse).to_pylist()
    return [_time_text(time, count % 1000) for time, count in zip(times, counts, strict=True)]

"""How a value becomes metadata: the same from a dict, a frame and an Arrow table."""

import dataclasses
import enum
import json
import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pydantic
import pytest

from tilemul import InvalidRequestError
from tilemul._contract.collections import metadata_texts
from tilemul._contract.metadata import table_rows

NEW_YORK = ZoneInfo("America/New_York")
NOON = datetime(2025, 3, 1, 12, tzinfo=UTC)


def stored(rows):
    return [json.loads(text) for text in metadata_texts(table_rows(rows))]


@pytest.mark.parametrize(
    ("value", "kind", "expected"),
    [
        (NOON, pa.timestamp("s", "UTC"), "2025-03-01T12:00:00Z"),
        (NOON.astimezone(NEW_YORK), pa.timestamp("ms", "America/New_York"), "2025-03-01T07:00:00-05:00"),
        (datetime(1969, 1, 1, 0, 0, 0, 250_000), pa.timestamp("us"), "1969-01-01T00:00:00.250000"),
        (pd.Timestamp(-1, tz="UTC"), pa.timestamp("ns", "UTC"), "1969-12-31T23:59:59.999999999Z"),
        (np.datetime64(1, "ns"), pa.timestamp("ns"), "1970-01-01T00:00:00.000000001"),
        (date(2025, 3, 1), pa.date32(), "2025-03-01"),
        (time(1, 2, 3, 400), pa.time64("ns"), "01:02:03.000400"),
        (timedelta(0), pa.duration("s"), "PT0S"),
        (-timedelta(400, 3660, 5), pa.duration("us"), "-P1Y35DT1H1M0.000005S"),
        (pd.Timedelta(1501), pa.duration("ns"), "PT0.000001501S"),
        (np.timedelta64(600, "s"), pa.duration("s"), "PT10M"),
        (Decimal("9.50"), pa.decimal128(5, 2), "9.50"),
        (Decimal("0.1234567890123456789012"), pa.decimal128(38, 22), "0.1234567890123456789012"),
        (Decimal(10**30), pa.decimal128(38, 0), 10**30),
        (np.float32(4.7), pa.float32(), 4.7),
        (np.float16(4.7), pa.float16(), 4.7),
        (b"text", pa.binary(), "text"),
        ("é", pa.dictionary(pa.int8(), pa.string()), "é"),
        ([np.float32(4.7), None], pa.large_list(pa.float32()), [4.7, None]),
        ([np.float32(4.7)], pa.list_(pa.float32(), 1), [4.7]),
        ({"a": np.float32(4.7), "b": np.nan}, pa.struct({"a": pa.float32(), "b": pa.float64()}), {"a": 4.7}),
        ({"a": date(2025, 3, 1)}, pa.map_(pa.string(), pa.date32()), {"a": "2025-03-01"}),
    ],
    ids=str,
)
def test_every_way_in_stores_a_value_alike(value, kind, expected):
    table = pa.table({"x": pa.array([value, value, None, value], kind)}).slice(1)
    ways = [
        [{"x": value}, {"x": pd.NA}, {"x": value}],
        table,
        table.to_batches()[0],
        table.to_pandas(types_mapper=pd.ArrowDtype),
        pd.DataFrame({"x": pd.Series([value] * 3, [1, 2, 3]).mask([False, True, False])}),
    ]
    for rows in ways:
        assert repr(stored(rows)) == repr([{"x": expected}, {}, {"x": expected}])


@pytest.mark.parametrize("dtype", ["float32", "Float32", "category"])
def test_a_frames_float32_is_taken_as_it_prints(dtype):
    assert stored(pd.DataFrame({"x": np.float32([4.7, np.nan])}).astype(dtype)) == [{"x": 4.7}, {}]


@pytest.mark.parametrize(
    "missing",
    [
        *(np.nan, np.float32("nan"), Decimal("NaN"), pd.NA, pd.NaT, np.datetime64("NaT", "ns")),
        *(np.timedelta64("NaT", "s"), np.ma.masked, pa.scalar(None, pa.int8())),
    ],
    ids=repr,
)
def test_a_missing_value_leaves_its_field_out(missing):
    row = {"a": missing, "b": {"c": missing}, "d": [1, missing], "e": None, "f": "NaN"}
    assert stored([row, missing]) == [{"b": {}, "d": [1, None], "e": None, "f": "NaN"}, {}]


def test_the_rule_reaches_into_every_container():
    class Rating(enum.Enum):
        GOOD = np.float32(4.7)

    class Model(pydantic.BaseModel):
        x: float

    Point = dataclasses.make_dataclass("Point", ["x"])
    given = [
        Rating.GOOD,
        Model(x=np.nan),
        Point(pd.NA),
        np.float32([[4.7]]),
        pd.Series([1, None], dtype="Int8"),
    ]
    given += [pa.array([4.7], pa.float32()), {np.int64(1): {2}}, uuid.UUID(int=0), Path("a/b")]
    expected = [4.7, {}, {}, [[4.7]], [1, None], [4.7], {"1": [2]}, str(uuid.UUID(int=0)), "a/b"]
    assert stored([{"x": given}]) == [{"x": expected}]
    assert stored([{"x": iter([1, 2])}, {"x": pd.NA}]) == [{"x": [1, 2]}, {}]


def holding_itself():
    items = []
    items += [items, items]
    return items


@pytest.mark.parametrize(
    ("value", "named"),
    [
        (Decimal("Infinity"), "not finite"),
        (np.timedelta64(1, "M"), "no fixed length"),
        (np.datetime64("12000-01-01"), "out of range"),
        (b"\xff", "utf-8"),
        (object(), "object is not a JSON value"),
        (holding_itself(), "holds itself"),
    ],
)
def test_a_value_without_a_form_is_refused_by_its_row(value, named):
    with pytest.raises(InvalidRequestError, match=f"row 1: .*{named}"):
        stored([{}, {"x": value}])


@pytest.mark.parametrize(
    ("column", "named"), [(pa.array([2**62], pa.timestamp("s")), "out of range"), ([b"\xff"], "not text")]
)
def test_a_column_without_a_form_is_refused_by_its_name(column, named):
    with pytest.raises(InvalidRequestError, match=f"'x'.*{named}"):
        stored(pa.table({"x": column}))

"""Filters against Python's own comparison, whichever way the rows and the filter arrive."""

import json
import operator
import random
import tracemalloc
import urllib.request
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tilemul
from tests.service.test_cli import cli, offline  # noqa: F401

ORDERS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}
ZONES = [UTC, ZoneInfo("America/New_York"), ZoneInfo("Asia/Kathmandu"), timezone(timedelta(hours=-8))]
MIDNIGHT = datetime(2025, 11, 2, tzinfo=UTC)  # New York has an hour twice on this day
ROWS = 60


def instant(rng):
    hours, microseconds = rng.randint(-30, 30), rng.choice([0, 0, 0, 1, 250_000])
    return MIDNIGHT + timedelta(hours=rng.choice([hours, hours // 24 * 24]), microseconds=microseconds)


# For each field: its type in Parquet, and how to draw a value.
FIELDS = {
    "zoned": (pa.timestamp("ns", "America/New_York"), lambda rng: instant(rng).astimezone(rng.choice(ZONES))),
    "naive": (pa.timestamp("us"), lambda rng: instant(rng).replace(tzinfo=None)),
    "day": (pa.date32(), lambda rng: instant(rng).date()),
    "clock": (pa.time64("us"), lambda rng: instant(rng).time()),
    "lasts": (pa.duration("us"), lambda rng: (instant(rng) - MIDNIGHT) * rng.choice([1, 1 / 60, 400])),
    "price": (
        pa.decimal128(38, 22),
        lambda rng: Decimal(f"{rng.choice([-120, -9, 0, 9, 25, 120])}{rng.choice(FRACTIONS)}"),
    ),
    "rating": (pa.float32(), lambda rng: np.float32(rng.randint(-20, 50) / 10)),
    "word": (pa.string(), lambda rng: rng.choice(["1.10", "1.1", "9", "10", "007", "Paris", "2025-03", ""])),
}
FRACTIONS = ["", "", ".00", ".5", ".50", ".1", ".1000000000000000000001", ".0999999999999999999999"]
COMPARABLE = [["zoned", "naive", "day"], ["clock"], ["lasts"], ["price", "rating"], ["word"]]


def comparable(value):
    """A time without a zone is UTC, a date is its midnight, and a float is what it prints as."""
    if type(value) is date:
        value = datetime.combine(value, time())
    if isinstance(value, datetime):
        return value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)
    return Decimal(str(value)) if isinstance(value, float | np.float32) else value


def holds(values, op, operand):
    if op in ("$ne", "$nin"):
        return not holds(values, {"$ne": "$eq", "$nin": "$in"}[op], operand)
    if op == "$in":
        return any(holds(values, "$eq", item) for item in operand)
    if op == "$exists":
        return bool(values) == operand
    return any(ORDERS.get(op, operator.eq)(comparable(value), comparable(operand)) for value in values)


def values_at(value, path):
    if isinstance(value, list):
        return [found for item in value for found in values_at(item, path)]
    return [value] if not path else values_at(value[path[0]], path[1:]) if path[0] in value else []


def random_row(rng):
    def fields():
        return {name: draw(rng) for name, (_, draw) in FIELDS.items() if rng.random() < 0.9}

    lists = {name: [draw(rng) for _ in range(rng.randint(1, 3))] for name, (_, draw) in FIELDS.items()}
    return {**fields(), "one": fields(), "many": [fields() for _ in range(rng.randrange(3))], "lists": lists}


def random_condition(rng):
    def operand():
        value = FIELDS[rng.choice(names)][1](rng)
        return rng.choice([value, value, float(value), int(value)]) if isinstance(value, Decimal) else value

    names, op = rng.choice(COMPARABLE), rng.choice([*ORDERS, *ORDERS, "$eq", "$ne", "$in", "$nin", "$exists"])
    field = rng.choice(["", "", "one.", "many.", "lists."]) + rng.choice(names)
    if op == "$exists":
        return field, op, rng.random() < 0.5
    return field, op, [operand() for _ in range(4)] if op in ("$in", "$nin") else operand()


def post(url, body, decimal):
    """Sends JSON as another program would write it."""

    def written(value):
        if isinstance(value, timedelta):
            return pd.Timedelta(value).isoformat()
        if isinstance(value, Decimal):
            return decimal(value)
        return float(value) if isinstance(value, np.float32) else value.isoformat()

    text = json.dumps(body, default=written).encode()
    with urllib.request.urlopen(
        urllib.request.Request(url, text, {"Content-Type": "application/json"})
    ) as reply:
        return json.load(reply)


@pytest.mark.parametrize("way", ["dicts", "frame", "json", "parquet"])
def test_filters_agree_with_pythons_own_comparison(server, tm, cli, way):  # noqa: F811
    rng, url = random.Random(way), f"{server.url}/v1/collections/by-value"
    rows, ids, vectors = [random_row(rng) for _ in range(ROWS)], list(range(ROWS)), [[1.0]] * ROWS
    docs = tm.create_collection("by-value", 1)
    if way == "json":
        post(f"{url}/upsert", {"ids": ids, "vectors": vectors, "metadata": rows}, "{:.22f}".format)
    elif way == "parquet":
        types = {name: kind for name, (kind, _) in FIELDS.items()}
        lists = pa.struct({name: pa.list_(kind) for name, kind in types.items()})
        types |= {"one": pa.struct(types), "many": pa.list_(pa.struct(types)), "lists": lists}
        table = pa.Table.from_pylist(rows, pa.schema(types)).append_column("id", [ids])
        pq.write_table(table.append_column("vector", [vectors]), "by-value.parquet")
        loaded = cli("collections load by-value.parquet")
        assert loaded.code == 0, loaded.err
    else:
        docs.upsert(ids, vectors, pd.DataFrame(rows) if way == "frame" else rows)
    telling = 0
    for turn in range(400):
        field, op, operand = random_condition(rng)
        expected = [id for id in ids if holds(values_at(rows[id], field.split(".")), op, operand)]
        where = {field: {op: operand}}
        if turn % 2:
            found = docs.search([1], ROWS, where=where, with_metadata=False).ids
        else:
            found = post(f"{url}/rows", {"where": where}, lambda number: {"$decimal": str(number)})["ids"]
        assert found == expected, where
        telling += 0 < len(expected) < ROWS
    docs.drop()
    assert telling > 300


@pytest.fixture
def docs():
    with tilemul.embedded() as tm:
        yield tm.create_collection("docs", 1)


NOON = datetime(2025, 3, 1, 12, tzinfo=UTC)
TIMES = ["2025-03-01T12:00:00Z", "2025-03-01 13:00+0100", "20250301T070000-05", "2025-03-01t12:00:00,000 UTC"]


@pytest.mark.parametrize(
    ("values", "condition", "expected"),
    [
        (
            ["2025-03-01T20:00-08:00", "2025-03-02T08:00+09:00"],
            {"$gte": datetime(2025, 3, 2, tzinfo=UTC)},
            [0],
        ),
        ([NOON, NOON + timedelta(milliseconds=250)], {"$lt": NOON}, []),
        ([pd.Timestamp("2025-03-01")], {"$lte": date(2025, 3, 1)}, [0]),
        ([pd.Timestamp(NOON), pd.Timestamp(NOON) + pd.Timedelta(1)], {"$gt": NOON}, [1]),
        (TIMES, NOON, [0, 1, 2, 3]),
        ([*map(Decimal, ["9.50", "25.00", "120.00"])], {"$lt": Decimal(30)}, [0, 1]),
        ([*map(Decimal, ["9.50", "25", "1.2E+2"])], {"$lt": 30}, [0, 1]),
        ([*map(Decimal, ["1E-400", "-1E-400", "1E+400", "-1E+400", "-0.0"])], {"$gt": 0}, [0, 2]),
        ([timedelta(minutes=9), timedelta(minutes=45)], {"$gt": timedelta(minutes=10)}, [1]),
        (["P1W", "PT168H", "P6DT1440M", "P0,5W", "-P7D", "P1M"], timedelta(7), [0, 1, 2]),
        (
            [time(12, tzinfo=UTC), time(12, 0, 0, 1, UTC), time(13, tzinfo=ZONES[3])],
            {"$gt": time(12)},
            [1, 2],
        ),
        ([np.float32(4.7), 4.699999809265137, 4.6999998], {"$gte": 4.7}, [0, 1]),
        ([1500000.25, 1023 / 1024], {"$in": [Decimal("1500000.25"), Decimal("0.9990234375")]}, [0, 1]),
        # Text stays text, and other text is no time.
        (["1.10", "1.1", 1.1], "1.1", [1]),
        (["1", "01", 1, True], 1, [2]),
        (["10", "9", "9.5"], {"$lt": "9"}, [0]),
        ([NOON, "2025-04-01", "2025-03"], {"$gte": "2025-03", "$lt": "2025-04"}, [0, 2]),
        (["2025-03-01_b", "2025-02-30", "2025-04", "2026", "never"], {"$gte": "2025-03-01"}, [0, 2, 3]),
        (["", "0", "PT1S", "01:00", 5, None, date(2025, 1, 1)], {"$lt": NOON}, [6]),
        (["Pending", "PT1H", "2025-01-01"], {"$gt": timedelta(0)}, [1]),
    ],
)
def test_a_delete_takes_the_right_rows(docs, values, condition, expected):
    ids = list(range(len(values)))
    docs.upsert(ids, np.ones((len(ids), 1)), [{"x": value} for value in values])
    docs.delete(where={"x": condition})
    assert sorted({*ids} - {*docs.get(ids).ids}) == expected


@pytest.mark.parametrize("outer", ["src", "s" * 30, "s" * 500])
def test_a_dot_names_a_field_within_an_object_or_stands_for_itself(docs, outer):
    field = f"{outer}.site.en"
    rows = [{outer: {"site": {"en": 1}}}, {outer: [{"site.en": 1}]}, {field: 1}, {outer: {"site": 1}}]
    docs.upsert(range(5), np.ones((5, 1)), [*rows, {f"{field}x": 1}])
    assert docs.search([1], where={field: 1}).ids == [0, 1, 2]
    assert docs.search([1], where={field: {"$ne": 1}}).ids == [3, 4]


@pytest.mark.parametrize(
    "missing", [np.nan, pd.NaT, pd.NA, np.datetime64("NaT", "s"), Decimal("NaN")], ids=repr
)
def test_a_missing_value_in_a_filter_is_refused(docs, missing):
    for condition in (missing, {"$lt": missing}, {"$nin": [missing]}):
        with pytest.raises(tilemul.InvalidRequestError, match="missing value"):
            docs.delete(where={"x": condition, "y": 1})


def test_a_delete_refuses_a_filter_that_is_true_whatever_a_row_holds(docs):
    docs.upsert([1], [[1]], [{"a": 1}])
    others = [{"b": n} for n in range(40)]
    for where in [
        {"$not": {"$not": {}}},
        {"$not": {"$and": [{"a": 1}, {"$not": {}}]}},
        {"a": {"$nin": []}},
        {"$not": {"a": {"$in": []}}},
        {"$or": [*others, {"a": 1}, {"a": {"$ne": 1.0}}]},
        {"$or": [{"a": {"$exists": True}}, {"a": {"$exists": False}}]},
        {"$or": [{"a": 1, "b": 2}, {"a": {"$ne": 1}}, {"$not": {"b": 2}}]},
    ]:
        assert docs.count(where) == 1
        with pytest.raises(tilemul.InvalidRequestError, match="every row"):
            docs.delete(where=where)
    for where in [{"$not": {}}, {"a": {"$in": []}}, {"$or": others * 2}, {"a": 2, "b": {"$nin": []}}]:
        assert docs.delete(where=where) == 0
    assert docs.delete(where={"a": {"$ne": 2}}) == 1


@pytest.mark.parametrize(
    "value", [list(range(3000)), {str(n): n for n in range(3000)}], ids=["list", "object"]
)
def test_a_long_name_is_not_repeated_for_each_value(docs, value):
    name = "n" * 10_000  # a copy for each value would take 30 MB
    docs.upsert([1], [[1]], [{name: value}])
    tracemalloc.start()
    try:
        assert docs.count({name: {"$in": list(range(3000))}}) == isinstance(value, list)
        assert tracemalloc.get_traced_memory()[1] < 8e6
    finally:
        tracemalloc.stop()

"""Filters over columns, held to a plain evaluator that looks at one row at a time."""

import operator
import random

import numpy as np
import pytest

from tilemul import InvalidRequestError
from tilemul._contract.json_text import to_json
from tilemul_workers._collections import columns, labels, matching
from tilemul_workers._collections.columns import Columns
from tilemul_workers._collections.filters import parse_filter
from tilemul_workers._collections.revisions import Revision

FIELDS = ["a", "ab", "", "a\0", "é", "a.b", "a.a", "'; DROP TABLE rows; --"]
NUMBERS = [0, -0.0, 1, 1.0, -1, 0.5, -2.5, 5e-324, 1e308, -1e308, 2.0**53, 2.0**63, -(2.0**63), 2**64 + 300]
NUMBERS += [
    sign * (base + step) for sign in (1, -1) for base in (2**53, 2**63, 10**400) for step in (-1, 0, 1)
]
STRINGS = ["", "01", "a", "a\0", "ab", "B", "true", "é", "\uffff", "\U0001f600", "$eq"]
SCALARS = [*NUMBERS, *STRINGS, True, False, None]
ORDERS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


def kind(value):
    return float if type(value) is int else type(value)


def listed(value):
    return value if isinstance(value, list) else [value]


def holds(row, field, op, operand):
    if op in ("$ne", "$nin"):
        return not holds(row, field, {"$ne": "$eq", "$nin": "$in"}[op], operand)
    if op == "$in":
        return any(holds(row, field, "$eq", item) for item in operand)
    if field == "a.a" and any(item == {"a": 1} for item in listed(row.get("a"))):
        row = {field: [1, *(listed(row[field]) if field in row else [])]}
    if op == "$exists":
        return (field in row) == operand
    values = [] if field not in row else listed(row[field])
    compare = ORDERS.get(op, operator.eq)
    return any(kind(value) is kind(operand) and compare(value, operand) for value in values)


def matches(row, where):
    def entry(name, operand):
        if name == "$not":
            return not matches(row, operand)
        if name in ("$and", "$or"):
            return (all if name == "$and" else any)(matches(row, part) for part in operand)
        conditions = operand if isinstance(operand, dict) else {"$eq": operand}
        return all(holds(row or {}, name, *condition) for condition in conditions.items())

    return all(entry(*item) for item in where.items())


def random_row(rng):
    def value():
        several = rng.choices([*SCALARS, [1], {"a": 1}], k=rng.randrange(4))
        return rng.choice([rng.choice(SCALARS)] * 5 + [several, {"a": 1}])

    return rng.choice([None] + [{field: value() for field in rng.sample(FIELDS, rng.randrange(6))}] * 9)


def random_filter(rng, depth=0):
    def condition():
        op = rng.choice(["$eq", "$ne", "$in", "$nin", "$exists", *ORDERS])
        if op in ("$in", "$nin"):
            return op, rng.choices(SCALARS, k=rng.randrange(6))
        return op, rng.choice(
            [True, False] if op == "$exists" else NUMBERS + STRINGS if op in ORDERS else SCALARS
        )

    def entry():
        name = rng.choice(FIELDS + ["absent"] + ["$and", "$or", "$not"] * (depth < 3))
        if name == "$not":
            return name, random_filter(rng, depth + 1)
        if name in ("$and", "$or"):
            return name, [random_filter(rng, depth + 1) for _ in range(rng.randint(1, 3))]
        return name, rng.choice([rng.choice(SCALARS), dict([condition()]), dict([condition(), condition()])])

    return dict(entry() for _ in range(rng.choice([0, 1, 1, 1, 1, 1, 2])))


@pytest.mark.parametrize("seed", range(4))
def test_columns_agree_with_a_plain_evaluator_however_they_were_made(seed, monkeypatch):
    monkeypatch.setattr(columns, "_BUILD_ROWS", 64)
    rng = random.Random(seed)
    rows = [random_row(rng) for _ in range(200)]
    whole = Columns(rows)
    joined = Columns.joined([Columns(rows[:1]), Columns([]), Columns(rows[1:50]), Columns(rows[50:])])
    chosen = rng.sample(range(200), 70)
    taken, odd = joined.take(chosen), whole.take(np.arange(200) % 2 == 1)
    telling = 0
    for _ in range(300):
        where = random_filter(rng)
        expected = np.array([matches(row, where) for row in rows])
        telling += 0 < expected.sum() < len(rows)
        for made, part in [
            (whole, ...),
            (whole, ...),
            (joined, ...),
            (taken, chosen),
            (odd, slice(1, None, 2)),
        ]:
            assert made.matches(parse_filter(where), None).tolist() == expected[part].tolist(), where
    assert telling > 100


def test_ids_and_texts_of_any_length_agree_with_python(monkeypatch):
    monkeypatch.setattr(labels, "RUN_BYTES", 3000)
    rng, tests = random.Random(0), ORDERS | {"$eq": operator.eq}
    tests |= {"$contains": operator.contains, "$prefix": str.startswith}
    pieces = ["a", "b", "é", '"\n', "\ud83d", "a" * 127, "b" * 256]

    def text():
        return "".join(rng.choices(pieces, k=rng.randrange(4)))

    ids = [*dict.fromkeys(text() for _ in range(200)), 7]
    texts = [[text() for _ in range(rng.randrange(3))] for _ in ids]
    forms = [lambda x: {"a.b": x}, lambda x: {"a": {"b": x}}, lambda x: {"a": [{"b": each} for each in x]}]
    metadata = [rng.choice(forms)(own) | {"n": n % 2, "b": text()} for n, own in enumerate(texts)]
    rows = Revision({n: (to_json(id), to_json(metadata[n])) for n, id in enumerate(ids)})
    for name, test in list(tests.items()) * 25:
        operand = text()
        by_id = np.array([isinstance(id, str) and test(id, operand) for id in ids])
        by_text = np.array([any(test(each, operand) for each in own) for own in texts])
        on_id, on_text, is_odd = (
            {"$id": {name: operand}},
            {"a.b": {name: operand}},
            np.arange(len(ids)) % 2 == 1,
        )
        for where, expected in [
            (on_id, by_id),
            (on_text, by_text),
            ({"$not": on_text, "n": 1}, ~by_text & is_odd),
            ({"$or": [on_text, {"n": 1}, {"$not": on_id}]}, by_text | is_odd | ~by_id),
        ]:
            assert matching.matches(rows, parse_filter(where)).tolist() == expected.tolist(), where


def test_every_pair_of_numbers_compares_exactly():
    made = Columns([{"n": number} for number in NUMBERS])
    for bound in NUMBERS:
        for op, compare in {**ORDERS, "$eq": operator.eq}.items():
            found = made.matches(parse_filter({"n": {op: bound}}), None)
            assert found.tolist() == [compare(number, bound) for number in NUMBERS], (op, bound)


def test_no_rows_and_no_metadata():
    for made in (Columns([]), Columns.joined([]), Columns([{"a": 1}]).take([])):
        assert made.matches(parse_filter({"a": 1}), None).shape == (0,)
    assert Columns([None, {}]).matches(parse_filter({"a": {"$ne": 1}}), None).tolist() == [True, True]


def nested(op, depth):
    return {"a": 1} if not depth else {op: nested(op, depth - 1) if op == "$not" else [nested(op, depth - 1)]}


@pytest.mark.parametrize(
    ("where", "named"),
    [
        ([], "where takes an object"),
        ({"$nor": []}, "$nor"),
        ({"a": {"$regex": "x"}}, "$regex"),
        ({"a": {"b": 1}}, "'b' is an unknown operator"),
        ({"a": {}}, "no operator"),
        ({"a": [1]}, "use $in"),
        ({"a": {"$in": 1}}, "$in on 'a' takes a list"),
        ({"a": {"$nin": [[1]]}}, "$nin"),
        ({"a": {"$gt": True}}, "$gt"),
        ({"a": {"$lte": None}}, "$lte"),
        ({"a": {"$lt": float("nan")}}, "$lt"),
        ({"a": {"$exists": 1}}, "$exists"),
        ({"a": {"$contains": 1}}, "$contains on 'a' takes a string"),
        ({"$id": {"$prefix": None}}, "$prefix on '$id' takes a string"),
        ({"$id": True}, "an id is a string"),
        ({"$and": []}, "$and"),
        ({"$or": {"a": 1}}, "$or"),
        ({"$or": [1]}, "$or"),
        ({"$not": [{"a": 1}]}, "$not"),
        (nested("$not", 33), "$not nests too deep"),
        (nested("$or", 33), "$or nests too deep"),
        ({"$or": [{}] * 3000}, "2,048 operators"),
        ({"a": {"$in": [0] * 100_001}}, "100,000 values"),
    ],
)
def test_a_bad_filter_is_refused_by_its_operator(where, named):
    with pytest.raises(InvalidRequestError) as refusal:
        parse_filter(where)
    assert named in str(refusal.value)


def test_masks_are_cached_within_a_bound_and_cannot_be_spoilt(monkeypatch):
    made = Columns([{"n": n} for n in range(8000)])
    bare = made.nbytes
    for n in range(400):
        made.matches(parse_filter({"n": {"$lt": n}}), None)[:] = True
    assert bare < made.nbytes <= bare + 16 * 8000
    monkeypatch.setattr(columns._Index, "mask", None)
    assert made.matches(parse_filter({"n": {"$lt": 399.0}}), None).sum() == 399


@pytest.mark.parametrize(
    ("row", "most_bytes"),
    [
        (lambda n: {"tenant": f"t{n % 100}", "year": 2000 + n % 25, "open": n % 2 == 0}, 14),
        (lambda n: {"tenant": f"t{n % 100}", "year": 2000 + n % 25, "serial": n}, 40),
        (lambda n: {f"field{n}": 1}, 40),
    ],
)
def test_sparse_and_unique_fields_stay_small(row, most_bytes):
    assert Columns([row(n) for n in range(5000)]).nbytes < most_bytes * 5000

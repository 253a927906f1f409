"""Long JSON is read in spans. With tiny spans, small texts show that it gives what a parse at once gives."""

import json
import random
import tracemalloc

import numpy as np
import pytest

from tests.service.formats.samples import dense, read
from tests.service.formats.test_fuzz import damaged
from tests.wire import connect
from tilemul._contract import json_arrays, long_json
from tilemul._contract.errors import Error, InvalidRequestError, TooLargeError
from tilemul._contract.options import parse_options
from tilemul_workers._files.conversion import convert
from tilemul_workers._files.detect import read_matrix
from tilemul_workers._files.json_values import from_json

TEXTS = [
    '[[1.5, "NaN", true], [-3, 9007199254740993, -Infinity], [0, 1e300, -0.0]]',
    "[[[1], [2]], [[3], [4]], [[5], [6]], [[7], [8]],\n [[9],                              [10]]]",
    '{"dtype": "uint64", "shape": [2, 2],\r\n "data": [18446744073709551615, 1, 9007199254740993.0, 1e18]}',
    '{"shape": [2, 2], "dtype": "int8", "data": [1, 2], "indices": [1, 1], "indptr": [0, 2, 2]}',
    '\ufeff{"é\\"[,": [{"a": {}}, null, "\\\\", "a long text, with ] and } and \\" in it"], "b": [[], []]}',
]


def cut_into(monkeypatch, span_bytes, plain_items=0):
    monkeypatch.setattr(long_json, "_WHOLE_BYTES", 0)
    monkeypatch.setattr(long_json, "_SPAN_BYTES", span_bytes)
    monkeypatch.setattr(long_json, "_PLAIN_ITEMS", plain_items)
    monkeypatch.setattr(long_json.time, "sleep", lambda _: None)


def plain(value):
    if isinstance(value, long_json.LongList):
        value = [item for batch in value.batches() for item in batch]
    if isinstance(value, list):
        return list(map(plain, value))
    if isinstance(value, dict | long_json.LongObject):
        return {name: plain(member) for name, member in value.items()}
    return value


def outcome(work, *arguments):
    try:
        return repr(work(*arguments))
    except Error as error:
        return f"refused: {error}"


def matrix_of(loads, text, dtype=None):
    data = convert(from_json(loads(text)).data, dtype)
    return data.shape, data.dtype, data.tobytes() if isinstance(data, np.ndarray) else data


@pytest.mark.parametrize("text", TEXTS, ids=range(len(TEXTS)))
def test_spans_give_the_values_and_errors_of_one_parse(text, monkeypatch):
    generator, same_words, refused = random.Random(0), 0, 0
    for file in [text.encode(), *damaged(text.encode())]:
        longest_word = max(map(len, file.replace(b",", b" ").split()), default=0)
        cut_into(
            monkeypatch, max(longest_word, generator.choice([8, 24, 60, 200])), generator.choice([0, 64])
        )
        for expected, found in (
            (outcome(json_arrays.loads, file), outcome(lambda file: plain(long_json.loads(file)), file)),
            (outcome(matrix_of, json_arrays.loads, file), outcome(matrix_of, long_json.loads, file)),
        ):
            # Of two faults in one text, either may be the one that is named.
            assert found == expected or found[:8] == expected[:8] == "refused:", file
            refused += expected.startswith("refused:")
            same_words += expected.startswith("refused:") and found == expected
    assert same_words > 0.9 * refused


ROWS = "[1,2]," * 50


@pytest.mark.parametrize("span_bytes", [8, 64])
@pytest.mark.parametrize(
    "text",
    [
        f"[{ROWS}[3]]",
        f"[{ROWS}{'[3],' * 50}[3]]",
        f"[{ROWS}4]",
        f"[{ROWS}[{'1,' * 50}1]]",
        f"[[{'1,' * 50}1],{ROWS}[1,2]]",
        f"[[{ROWS}[1,2]],[{ROWS}[1,null]]]",
        f'[{ROWS}[1,"2"]]',
        f"[{ROWS}[1,[{ROWS}[]]]]",
        f"[{ROWS}[1,1e999]]",
        f"[{ROWS}\n]",
        f"[{ROWS},[1,2]]",
        f"[{ROWS}[1,2",
        f"[{ROWS}[1,2]] x",
        f'[{ROWS}\n"é", "abc',
        f"[{ROWS}{'[' * 40}{']' * 40}]",
        f'{{"data": [{ROWS}[1,2]], "data": 1}}',
        f'{{"data": [{ROWS}[1,300]], "dtype": "int8"}}',
        f'{{"data": [{ROWS}[1,2]], "shape": [2, 51]}}',
    ],
    ids=lambda text: text[-12:],
)
def test_one_fault_is_named_in_the_same_words(text, span_bytes, monkeypatch):
    cut_into(monkeypatch, span_bytes, plain_items=3)
    expected = outcome(matrix_of, json_arrays.loads, text.encode())
    assert expected.startswith("refused:")
    assert outcome(matrix_of, long_json.loads, text.encode()) == expected


def test_64_bit_integers_stay_exact(monkeypatch):
    cut_into(monkeypatch, 32)
    numbers = [0] * 20 + [2**63 - 1, -(2**63), 2**53 + 1, -(2**62) - 511, 7]
    text = json.dumps(numbers)
    assert dense(text, "int64").tolist() == numbers
    assert dense(text).tolist() == list(map(float, numbers))
    assert dense(f"[1, {2**64 - 1}, {2**63 + 1025}.0]", "uint64").tolist() == [1, 2**64 - 1, 2**63 + 1025]
    for number in (-(2**63) - 1, 2**63 + 1, "9007199254740993.5"):
        with pytest.raises(InvalidRequestError, match=rf"holds {number} at \[25\]"):
            dense(f"{text[:-1]}, {number}]", "int64")
    for vector in (numbers, [*numbers, *[1.0] * 20], [*numbers, *[0.5] * 20]):
        found = parse_options({"bias": long_json.loads(json.dumps(vector).encode())}).bias
        np.testing.assert_array_equal(found, parse_options({"bias": vector}).bias, strict=True)


def test_comments_and_encodings_across_pieces(monkeypatch):
    monkeypatch.setattr("tilemul_workers._files.text._BLOCK_CHARACTERS", 16)
    text = '```json\n{"' + "#/" * 40 + '":\n// one\n[' + "[1],\n  # two\n\xa0\n" * 3 + "[1]]}\n```\n\x1a"
    for encoding in ("utf-8", "utf-16", "cp1252"):
        found = read(text.encode(encoding))
        assert found.data.tolist() == [[1]] * 4
        assert found.notes == ["skipped lines 1, 14: a code fence", "skipped lines 3, 5, 8, 11: a comment"]


@pytest.mark.parametrize("item", ["[1]", "[]", "1", "1.5"])
def test_long_json_never_becomes_python_objects_all_at_once(item, monkeypatch):
    text = f"[{f'{item},' * (40_000 // len(item + ','))}{item}]".encode()
    cut_into(monkeypatch, 1024)
    tracemalloc.start()
    try:
        from_json(long_json.loads(text))
        assert tracemalloc.get_traced_memory()[1] < 10 * len(text)
    finally:
        tracemalloc.stop()


def test_plain_numbers_bypass_the_exact_parser():
    value = long_json.loads(json.dumps([[0.5, 2]] * 30_000).encode())
    assert all(isinstance(block, np.ndarray) for block in value.blocks())


def test_reading_stops_when_it_is_no_longer_wanted():
    text, calls = json.dumps([[0.123456789] * 10] * 3000).encode(), []
    read_matrix(text, check_wanted=lambda: calls.append(None))
    assert len(calls) > len(text) // (32 << 10) * 2  # at each span, of checking and of reading

    def give_up_near_the_end():
        if len(calls) < 3:
            raise KeyboardInterrupt
        calls.pop()

    with pytest.raises(KeyboardInterrupt):
        read_matrix(text, check_wanted=give_up_near_the_end)


def test_an_object_of_many_matrices(monkeypatch):
    text = json.dumps({f"w{index}": [[index, 1]] for index in range(10_000)})
    assert dense(text, tensor="w9876").tolist() == [[9876, 1]]
    monkeypatch.setattr(long_json, "_MAX_NAMES", 9_999)
    with pytest.raises(TooLargeError, match="more than 9,999 named members"):
        read(text)


def test_every_route_takes_long_json(server):
    a, bias = np.arange(60_000).reshape(2, -1) % 7, np.arange(30_000) + 2**60
    inputs = [
        {"name": name, "datatype": "INT64", "shape": x.shape, "data": x.tolist()}
        for name, x in (("A", a), ("B", a.T))
    ]
    with connect(server) as http:
        product = {
            "a": [[1, 2]],
            "b": a.tolist(),
            "bias": bias.tolist(),
            "a_dtype": "int64",
            "b_dtype": "int64",
        }
        assert http.post("/v1/matmul", json=product).json()["data"] == ([[1, 2]] @ a + bias).tolist()
        packed = http.post("/v1/pack", json={"x": a.tolist(), "tile": a.shape}).json()
        assert packed["data"] == [[a.tolist()]]
        assert http.post("/v1/pack?tile=[2,30000]", json=a.tolist()).json() == packed
        inferred = http.post("/v2/models/matmul/infer", json={"inputs": inputs}).json()
        assert inferred["outputs"][0]["data"] == (a @ a.T).ravel().tolist()
        refused = http.post("/v1/matmul", json={"a": [[1]], "b": [[1]], "clamp": a.tolist()})
        assert (refused.status_code, "option 'clamp'" in refused.text) == (422, True)

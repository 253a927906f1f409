import numpy as np
import pytest

from tests.service.formats.samples import dense, read
from tilemul._contract.dtypes import DTYPES
from tilemul._contract.errors import InvalidRequestError, TooLargeError
from tilemul_workers._files.conversion import typed_operands
from tilemul_workers._operands.operand import Operand


@pytest.mark.parametrize(
    "file",
    [
        "[[1, 0], [0, 2.5]]",
        "\n[\r\n [1.0, 0e0],\r\n [false, 25E-1]\r\n]\r\n",
        "```json\n// weights\n[[1, 0], [0, 2.5]]\n```",
        "[[1, 0], [0, 2.5]]".encode("utf-16"),
        "[[1, 0], [0, 2.5]]".encode("utf-8-sig"),
        '{"shape": [2, 2.0], "data": [1, 0, 0, 2.5]}',
        '{"weights": {"dtype": "bfloat16", "data": [[1, 0], [0, 2.5]]}}',
        '{"columns": ["x", "y"], "index": [0, 1], "data": [[1, 0], [0, 2.5]]}',
        '{"shape": [2, 2], "data": [1, 2, 0.5], "indices": [0, 1, 1], "indptr": [0, 1, 3]}',
    ],
)
def test_forms(file):
    assert dense(file).tolist() == [[1, 0], [0, 2.5]]


def test_shapes_and_non_finite_values():
    assert [dense(text).shape for text in ("[]", "[[], []]", "[1]", "[[[1, 2]]]")] == [
        (0,),
        (2, 0),
        (1,),
        (1, 1, 2),
    ]
    assert dense('{"shape": [2, 0, 3], "data": [[], []]}').shape == (2, 0, 3)
    assert str(dense('["NaN", "Infinity", "-Infinity", NaN]').tolist()) == "[nan, inf, -inf, nan]"


def test_64_bit_integers_stay_exact_however_they_are_spelled():
    text = "[9223372036854775807, -9007199254740993.0, 1e18, 2.0]"
    assert dense(text, "int64").tolist() == [2**63 - 1, -(2**53) - 1, 10**18, 2]
    assert dense(text).dtype == np.float64


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[[1, 2], [3]]", r"ragged: \[1\] has length 1, but \[0\] has length 2"),
        ("[[1], 2]", r"ragged: \[1\] is not a list"),
        ("[1, [2]]", r"matrix\[1\] is a list"),
        ("[[1, null]]", r"matrix\[0\]\[1\] is null"),
        ('[["1"]]', "is the text '1'"),
        ("[" + "9" * 400 + "]", "out of range"),
        ("[" * 33 + "]" * 33, "33 dimensions"),
        ("\n// note\n[1 2]", "line 3, column 4"),
        ('{"data": [[1, 2]], "shape": [2, 1]}', r"shape is \(2, 1\), but"),
        ('{"data": [1], "shape": [100000, 100000]}', "shape is"),
        ('{"data": [300], "dtype": "uint8"}', "uint8 cannot hold"),
        ('{"data": [1], "dtype": ["x"]}', "dtype is"),
        ('{"data": [1], "dytpe": "int8"}', "unknown member 'dytpe'"),
        ('{"data": [1], "indices": [0], "shape": [1, 1]}', "lacks the member 'indptr'"),
        ('{"data": [1], "indices": [-1], "indptr": [0, 1], "shape": [1, 1]}', "matrix.indices holds -1"),
        ('{"data": [9007199254740993], "indices": [0], "indptr": [0, 1], "shape": [1, 1]}', "give a dtype"),
    ],
    ids=lambda value: value[:24],
)
def test_faults_are_named(text, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        read(text)


def test_limits():
    with pytest.raises(TooLargeError, match="JSON file has 6 bytes"):
        read("[1, 2]", max_json_bytes=5)
    with pytest.raises(InvalidRequestError, match="deeper than 2"):
        read("[[[1]]]", max_nesting=2)


@pytest.mark.parametrize("other", DTYPES)
def test_untyped_numbers_take_their_type_from_the_other_side(other):
    matrix = Operand(np.ones((2, 2), DTYPES[other]))
    for numbers in (read("[[1, 2]]"), read("1.0,2.0")):
        assert typed_operands(numbers, matrix, "int8", other)[0].data.dtype == np.int8
        if other in ("bool", "int8", "uint8"):
            with pytest.raises(InvalidRequestError, match="set b_dtype"):
                typed_operands(matrix, numbers, None, None)
        else:
            expected = "float32" if other in ("float32", "float16", "bfloat16") else "float64"
            assert [side.data.dtype.name for side in typed_operands(matrix, numbers, None, None)] == [
                other,
                expected,
            ]


def test_two_untyped_sides_and_an_option_that_contradicts_a_file():
    numbers = read("[[1]]")
    assert [side.data.dtype for side in typed_operands(numbers, numbers, None, None)] == [np.float64] * 2
    assert [side.data.dtype for side in typed_operands(numbers, numbers, "float16", None)] == [
        np.float16,
        np.float32,
    ]
    with pytest.raises(InvalidRequestError, match="a is float64 already"):
        typed_operands(Operand(np.ones(1)), numbers, "float32", None)

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from hypothesis.extra import numpy as arrays

from tests.service.formats.samples import dense, read, saved
from tilemul._contract.errors import BadFileError, InvalidRequestError, TooLargeError

MATRIX = [[1.5, 2, -3], [4, 5000.25, 6]]
CLEAN = "1.5,2,-3\n4,5000.25,6\n"
GERMAN = "1,5;2;-3\n4;5000,25;6\n"

SAME = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final line end": CLEAN.strip(),
    "ctrl-z": CLEAN + "\x1a",
    "ctrl-z between joined files": CLEAN.replace("\n", "\n\x1a\n"),
    "a title with a stray quote": '"Run 3\nx,"y",z\n' + CLEAN,
    "labels that are quotes": 'x;y;z\n";1.5;2;-3\n";4;5000.25;6\n',
    "blank lines": "\n" + CLEAN.replace("\n", "\n  \n"),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "spaces": "  1.5     2    -3\n  4  5000.25\t6 \n",
    "padding": CLEAN.replace(",", " ,\t"),
    "trailing separators": CLEAN.replace("\n", ",\n") + ",,,\n",
    "quotes": '"1.5", "2","-3"\n\'4\',"5000.25",6\n',
    "thousands": '1.5,2,-3\n4,"5,000.25",6\n',
    "decimal commas": GERMAN,
    "decimal commas in tabs": GERMAN.replace(";", "\t"),
    "decimal commas in spaces": GERMAN.replace(";", " "),
    "decimal commas in quotes": '"1,5",2,-3\n4,"5000,25",6\n',
    "thousands points": GERMAN.replace("5000", "5.000"),
    "thousands spaces": GERMAN.replace("5000", "5\u202f000"),
    "spellings": "15E-1,+2.,\u22123\n\uff14,.500025D4,6e0\n",
    "header": "x,y,z\n" + CLEAN,
    "header of units in brackets": "[m],[s],[kg]\n" + CLEAN,
    "header of dates": "2024-01,2024-02,2024-03\n" + CLEAN,
    "header with a missing marker": "NA,EU,AS\n" + CLEAN,
    "header with quoted separators": '"x, in m";"y;z";w\n' + GERMAN,
    "titles": "Run 3; final,,\n,,\nRows:,2\n,Group,\nx,y,z\n" + CLEAN,
    "title over spaces": "Results of run 3\n" + CLEAN.replace(",", " "),
    "comments": "# x y z\n% exported\n" + CLEAN,
    "excel's hint": "sep=;\n" + GERMAN,
    "code fence": f"```csv\n{CLEAN}```\n",
    "markdown": "| x | y | z |\n|---|--:|---|\n| 1.5 | 2 | -3 |\n| 4 | 5000.25 | 6 |\n",
    "named text columns": "gene,x,y,z,remark\ng1,1.5,2,-3,\ng2,4,5000.25,6,checked\n",
    **{
        encoding: ("Größe,y,z\n" + CLEAN).encode(encoding)
        for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
    },
    "mark before a number": CLEAN.encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", SAME)
def test_a_file_as_people_save_it(name):
    assert dense(SAME[name]).tolist() == MATRIX


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,2,3\n4,,6\n", "line 2, column 2: the cell is empty"),
        ("1,2,\n4,5,6\n", "line 1, column 3: the cell is empty"),
        ("x,y,z\n1,2,\n4,5,\n", "line 2, column 3: the cell is empty"),
        ("1,2\n,\n3,4\n", "line 2: every cell is empty"),
        ("x\ty\n\t\n3\t4\n", "line 2: every cell is empty"),
        ('1\n""\n3\n', "line 2, column 1: the cell is empty"),
        ("1,2,3\n\n4,5\n", "line 3: the table is ragged"),
        ("1,2\n3,4,5\n6,7\n", "line 2: the table is ragged"),
        ("3 2\n1 2 3\n4 5 6\n", "line 1: .* declares 3 words, and has 2"),
        ("2 3\n1 2 3\n4 5 6\n", "line 1: the table is ragged"),
        (",x,y\n0,1.5,2\n1,3,4\n", "line 1: the first column has no name"),
        ('"","V1"\n"1",1.5\n"2",3\n', "line 1: the first column has no name"),
        ("Unnamed: 0,x\n0,1.5\n1,3\n", "line 1: the first column has no name"),
        (",0,1\n0,1.5,2\n1,3,4\n", "line 1: .* unnamed index"),
        ("0,1,2\n0.5,1.0,2.5\n", "line 1: .* column numbers"),
        ("about 1.5,2\n3,4\n", "line 1, column 1: 'about 1.5'"),
        ("about 1.5 2\n3 4\n5 6\n", "line 1: the table is ragged"),
        ("n/a,n/a\n3,4\n", "line 1, column 1: 'n/a'"),
        ("#DIV/0!,2\n3,4\n", "line 1, column 1: '#DIV/0!'"),
        ("5%\n3\n", "line 1, column 1: '5%'"),
        ("5%,6%\n7%,8%\n0,0\n", "line 1, column 1: '5%'"),
        ("gene,x,y\ng1,NA,NA\ng2,1,2\n", "line 2, column 2: 'NA'"),
        ("a,1,2\nb,3,4\n", "line 1, column 1: 'a' is not a number"),
        ("x,y\n$1,2\n$3,4\n", r"line 2, column 1: '\$1'"),
        ("x,y\n" + "a,1\n" * 200 + "5,1\n", "line 202, column 1: a number stands in a column of text"),
        ("1,2\n3,4\nTotal,6\n", "line 3, column 1: 'Total'"),
        ("1,2\n1_000,4\n", "line 2, column 1: '1_000'"),
        ("1,2\n2\u00b2,4\n", "line 2, column 1"),
        ("1\t1,234\n2\t3\n", "line 1: '1,234' is ambiguous"),
        ("1;2\n3;6.000\n", "line 2: '6.000' is ambiguous"),
        ("id,x\na,1\nb,2\nTotal,3\n", "line 4: this row seems to hold totals"),
        ("1.000;2.500\n", "line 1: '1.000' is ambiguous"),
        ("1.234;1,234\n", "line 1: '1,234' is ambiguous"),
        ("1,5;2\n2.5;3\n", "line 2, column 1: '2.5' does not fit the decimal mark"),
        ("1,2\n1e999,3\n", "line 2: the number 1e999 is out of range"),
        ("x\n1,5\n2,05\n", "line 3: '2,05' could be one number or two"),
        ('""', "no rows of numbers"),
        ("x,y\n", "no rows of numbers"),
        ("\n# nothing\n", "no numbers"),
    ],
    ids=lambda value: value[:24],
)
def test_doubt_names_the_line_and_the_cause(text, cause):
    with pytest.raises(BadFileError, match=cause):
        read(text)


@pytest.mark.parametrize(
    ("text", "notes"),
    [
        (CLEAN, []),
        ("Report\n\nx,y,z\n" + CLEAN, ["skipped lines 1, 3: a title or header", "skipped line 2: blank"]),
        ("#\n" * 7 + CLEAN, ["skipped lines 1, 2, 3, 4, 5 and 2 more: a comment"]),
        ("id,x\na,1\nb,2\n", ["skipped line 1: a title or header", "skipped the column 'id'"]),
        (GERMAN, ["read commas as decimal marks, as in '1,5'"]),
        ("1,234;5\n", ["read '1,234' on line 1 as decimals, not thousands"]),
        ("0,1,2\n3,4,5\n", ["read line 1 as data, though 0, 1, 2, ... could be column numbers"]),
    ],
)
def test_notes_say_what_was_skipped_or_assumed(text, notes):
    assert read(text).notes == notes


def test_one_row_one_column_and_words_for_numbers():
    assert dense("1,2,3").tolist() == [[1, 2, 3]]
    assert dense("Weights of run 2\n1\n2.5\n").tolist() == [[1], [2.5]]
    assert str(dense("NAN,Inf,-infinity,TRUE,False").tolist()) == "[[nan, inf, -inf, 1.0, 0.0]]"


def test_labels_may_look_like_values():
    assert dense("word,x\nthe,1\nnan,2\n7up,3\nof,4\nand,5\n").tolist() == [[1], [2], [3], [4], [5]]


def test_a_line_without_end_is_refused():
    with pytest.raises(TooLargeError, match="line 2 is longer"):
        read(b"1\n" + b"1" * (17 << 20))


def test_a_late_decimal_comma_decides_the_earlier_cells():
    assert dense("1.000;2\n" * 300 + "0,5;2\n")[[0, -1]].tolist() == [[1000, 2], [0.5, 2]]


def test_64_bit_integers_stay_exact_however_they_are_spelled():
    text = "1,9007199254740993\n9007199254740993.0,1.8446744073709551615e19\n"
    assert dense(text, "uint64").tolist() == [[1, 2**53 + 1], [2**53 + 1, 2**64 - 1]]
    assert dense(text).dtype == np.float64
    with pytest.raises(InvalidRequestError, match="int64 cannot hold"):
        dense("9007199254740993.5", "int64")


def test_long_and_wide_tables_and_a_fault_far_down():
    matrix = np.random.default_rng(0).normal(size=(3000, 8))
    file = saved(np.savetxt, matrix, delimiter=",")
    np.testing.assert_array_equal(dense(file), matrix)
    wide = matrix.reshape(2, -1)
    np.testing.assert_array_equal(dense(saved(np.savetxt, wide)), wide)
    with pytest.raises(BadFileError, match="line 3001: the table is ragged"):
        read(file + b"1,2\n")


@settings(max_examples=100)
@given(
    arrays.arrays(np.float64, st.tuples(st.integers(1, 4), st.integers(2, 4))),
    st.sampled_from([(",", "."), (";", "."), (";", ","), ("\t", "."), (" ", "."), ("|", ".")]),
    st.sampled_from(["{}", '"{}"', " {} "]),
    st.booleans(),
)
def test_any_dialect_gives_the_same_bits(matrix, marks, cell, header):
    delimiter, decimal = marks
    rows = [[f"c{column}" for column in range(matrix.shape[1])]] if header else []
    rows += [[repr(value).replace(".", decimal) for value in row] for row in matrix.tolist()]
    text = "\n".join(delimiter.join(map(cell.format, row)) for row in rows)
    assert str(dense(text).tolist()) == str(matrix.tolist())

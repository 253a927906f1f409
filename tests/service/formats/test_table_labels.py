"""A line or column that could be data is never dropped, and a label never becomes data."""

import re

import pandas as pd
import pytest

from tests.service.formats.samples import dense, read
from tilemul._contract.errors import BadFileError, InvalidRequestError

MATRIX = [[0.5, 1.5], [2.5, 3.5]]
OCTAVE = "# Created by Octave 7.3.0\n"
OCTAVE_MATRIX = "# name: x\n# type: matrix\n# rows: 2\n# columns: 2\n 0.5 1.5\n 2.5 3.5\n\n\n"


def lines(text):
    return text.replace(" / ", "\n") + "\n"


@pytest.mark.parametrize(
    "text",
    [
        '"V1" "V2" / "1" 0.5 1.5 / "3" 2.5 3.5',
        '"x"\t"y" / "7.1"\t0.5\t1.5 / "7.2"\t2.5\t3.5',
        '"1" 0.5 1.5 / "3" 2.5 3.5',
        "V1 V2 / 1 0.5 1.5 / 3 2.5 3.5",
        "x,y / 7,0.5,1.5 / 3,2.5,3.5",
        'x y / "a b" 0.5 1.5 / c 2.5 3.5',
        "     [,1] [,2] / [1,]  0.5  1.5 / [2,]  2.5  3.5",
        '"";"x";"y" / "a";0,5;1,5 / "#b";2,5;3,5',
        ",0,1 / a,0.5,1.5 / b,2.5,3.5",
        "token,x,y / # a remark / //,0.5,1.5 / # and, another / ball,2.5,3.5",
        "2 2 / cat 0.5 1.5 / dog 2.5 3.5",
        "2 2 / </s> 0.5 1.5  / 2008 2.5 3.5 ",
        "cat 0.5 1.5 / dog 2.5 3.5",
        'cat 0.5 1.5 / "new york" 2.5 3.5',
        OCTAVE + OCTAVE_MATRIX,
        "# name: run 1 / # type: calibration / 0.5 1.5 / 2.5 3.5",
        "Results of run 3 /  0.5  1.5 /  2.5  3.5",
        "l1,l2 / 0.5,1.5 / 2.5,3.5",
        'note,x,y / "see [1, 2]",0.5,1.5 / [3] ibid,2.5,3.5',
    ],
)
def test_labels_are_left_out(text):
    assert dense(lines(text)).tolist() == MATRIX


@pytest.mark.parametrize(("top", "delimiter"), [("token,d0,d1\n", ","), ("", " "), ("{} 2\n", " ")])
@pytest.mark.parametrize("repeats", [1, 1000])
def test_any_token_is_a_label(top, delimiter, repeats):
    tokens = ["play", "##ing", "%", "ball", "#", "//", "```", "Größe", "猫", "nan", "'", "and", "it", "is"]
    tokens += ['"', ",", ":", "2008", "of", "a", "an", "total", "to"] if delimiter == " " else []
    tokens *= repeats
    text = "".join(delimiter.join([token, f"{row}.5", "-1"]) + "\n" for row, token in enumerate(tokens))
    assert dense(top.format(len(tokens)) + text).tolist() == [[row + 0.5, -1] for row in range(len(tokens))]


@pytest.mark.parametrize(
    ("text", "cause", "readings"),
    [
        ("0,1 / 0.5,-1.25 / 0.75,0.25", "line 1: .*header", {"header": [(2, 2), (3, 2)]}),
        ("0 / 0.5 / 0.75", "line 1: .*header", {"header": [(2, 1), (3, 1)]}),
        ("0;1 / 7;0,5 / 8;0,75", "line 1: .*header", {"header": [(2, 2), (3, 2)]}),
        ("Sales / 2023,2024 / 0.5,1.5", "line 2: .*header", {"header": [(1, 2), (2, 2)]}),
        ('"5","7" / 1,2', "line 1: .*header", {"header": [(1, 2), (2, 2)]}),
        (",x / 0,1.5 / 1,3", "line 1: .*index", {"index_column": [(2, 1), (2, 2)]}),
        ("x y / 1 1.5 0 / 3 4 7", "line 1: .*one name short", {"index_column": [(2, 2), (2, 3)]}),
        ("x / 0,1.5 / 1,4", "line 1: .*one name short", {"index_column": [(2, 1), (2, 2)]}),
        ("4 3 2 / 1 1 1.5 / 4 2 0.5", "line 1: .*%%MatrixMarket", {"header": [(2, 3), (3, 3)]}),
        ("% by hand / 4\t3\t1 / 4\t2\t5", "line 2: .*%%MatrixMarket", {"header": [(1, 3), (2, 3)]}),
        ("l.5 / 2.5 / 3.5", "line 1, column 1: 'l.5'", {"header": [(2, 1)]}),
        ("O2 / 2.5 / 3.5", "line 1, column 1: 'O2'", {"header": [(2, 1)]}),
        ("=1.5 / 2.5", "line 1, column 1: '=1.5'", {"header": [(1, 1)]}),
        ("l.5,O.5 / 2.5,3.5", "line 1, column 1: 'l.5'", {"header": [(1, 2)]}),
        ("a,1,2 / b,3,4", "line 1, column 1: 'a'", {"index_column": [(2, 2)]}),
        ("w,x / a,1 / b,2 / 7,3", "line 2, column 1: 'a'", {"index_column": [(3, 1)]}),
        ("a 1.5 / b 2.5 / Total 4", "line 3: .*totals", {"index_column": [(3, 1)]}),
        ("w,x / a,1 / total,2", "line 3: .*totals", {"index_column": [(2, 1)]}),
    ],
)
def test_an_error_names_the_option_that_settles_it(text, cause, readings):
    [(option, shapes)] = readings.items()
    with pytest.raises(BadFileError, match=cause) as refusal:
        read(lines(text))
    assert f"`{option}`" in str(refusal.value)
    for value, shape in zip((True, False), shapes, strict=False):
        assert dense(lines(text), **{option: value}).shape == shape


def test_stated_delimiters_and_decimal_marks():
    for text in ("x / 1,5 / 2,25", "1,5 / 2,05"):
        with pytest.raises(BadFileError, match="one number or two; set `delimiter`"):
            read(lines(text))
    assert dense("x\n1,5\n2,25\n", delimiter=";").tolist() == [[1.5], [2.25]]
    assert dense("1,5\n2,05\n", delimiter="comma").tolist() == [[1, 5], [2, 5]]
    assert dense("1:2\n3:4\n", delimiter=":").tolist() == [[1, 2], [3, 4]]
    for text, point, comma in (("1\t1,234\n2\t3\n", 1234, 1.234), ("1\t6.000\n2\t3\n", 6, 6000)):
        with pytest.raises(BadFileError, match=r"line 1: .* is ambiguous.*`decimal`"):
            read(text)
        assert [dense(text, decimal=mark)[0, 1] for mark in ".,"] == [point, comma]


def test_stated_headers_and_indices():
    assert dense("x,y\n1,2\n", header=True).tolist() == [[1, 2]]
    assert dense("name,2023\n5,1\n6,2\n", header=True, index_column=True).tolist() == [[1], [2]]
    assert dense("hue,x\n#f00,1\n#0f0,2\n", index_column=True).tolist() == [[1], [2]]
    assert dense("2 2\n7 0.5 1.5\n3 2.5 3.5\n", index_column=True).tolist() == MATRIX
    with pytest.raises(BadFileError, match="line 1, column 1: 'x'"):
        read("x,y\n1,2\n", header=False)


@pytest.mark.parametrize("option", [{"header": 0}, {"index_column": 0}, {"delimiter": "."}, {"decimal": ";"}])
def test_a_bad_option_is_named(option):
    with pytest.raises(InvalidRequestError, match=f"option '{min(option)}'"):
        read("1,2\n", **option)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("value / about 1.5 / 2.5 / 3 / 4", "line 2, column 1: 'about 1.5'"),
        ("gene,x,y / g1,, / g2,1,2", "line 2, column 2: the cell is empty"),
        ("a,b,x / one,two,NA / three,four,1", "line 2, column 3: 'NA'"),
        ("token,x,y / play,1,2 / ##ing,3 / ball,4,5", "line 3: the table is ragged"),
        ("token,x,y / play,1,2 / ##ing,3,oops", "line 3, column 3: 'oops'"),
        ('x,y,note / 1,2,a / 3,4,"b / 5,6,c', "line 3, column 3: a quote is left open"),
        ('x,note / 1,"a / b" / oops,c / 2,d', "line 4, column 1: 'oops'"),
        ("name 2023 2024 / a 1.5 2 / b 3 4", "line 1, column 1: 'name'"),
        ("1 0 / cat", "line 2: the table is ragged"),
        ("3 2 / cat 0.5 1.5 / dog 2.5 3.5", "line 1: .* declares 3 words, and has 2"),
        ('text,n,embedding / fox,2,"[0.5, 1.5]" / dog,3,"[2.5, 3.5]"', "line 2: .*'embedding' holds vectors"),
        ("v\tn / [0.5 1.5 2.5]\t2 / [2.5 3.5 1.]\t3", "line 2: .*'v' holds vectors"),
        ('n,v / 2,"{1,2}" / 3,"{3,4}"', "line 2: .*'v' holds vectors"),
        ('n,v / 2,"[np.float32(0.5), np.float32(1)]"', "line 2: .*'v' holds vectors"),
        ('n,v / 2,"array([-0.5,  1. ])"', "line 2: .*'v' holds vectors"),
        ("n,v / 2,[0.5] / 3,[1.5]", "line 2: .*'v' holds vectors"),
        ("# name: S / # type: sparse matrix / # nnz: 2 / 1 1 1.5 / 4 2 -3", "line 2: .*Octave.*dlmwrite"),
        ("# name: d / # type: diagonal matrix / # rows: 2 / # columns: 2 / 1 / 1", "line 2: .*Octave"),
        ("# name: x / # type: matrix / # ndims: 3 /  1 1 2 /  1 /  2", "line 3: .*Octave"),
        ("# name: r / # type: double_range / # base, limit, increment / 1 5 1", "line 2: .*Octave"),
        (OCTAVE + OCTAVE_MATRIX * 2, "line 11: .*Octave"),
        (OCTAVE_MATRIX + " 1 2\n" * 30_000 + OCTAVE_MATRIX, "line 30010: .*Octave"),
    ],
    ids=lambda value: value[:24],
)
def test_what_is_not_the_matrix_is_refused(text, cause):
    with pytest.raises(BadFileError, match=cause):
        read(lines(text))


@pytest.mark.parametrize("top", ["Rows:,2", "My data, in full", "Title"])
def test_a_title_is_no_short_header(top):
    assert dense(f"{top}\n1.5,2,3\n4,5,6\n").shape == (2, 3)


def test_a_very_wide_table_has_labels_at_its_ends_and_is_not_examined_between(monkeypatch):
    from tilemul_workers._files import heading

    examined, kind = [], heading.kind
    monkeypatch.setattr(heading, "kind", lambda cell: examined.append(cell) or kind(cell))
    text = f"id,{'x,' * 50_000}class\n" + f"a,{'1,' * 50_000}b\n" * 2
    assert dense(text).tolist() == [[1] * 50_000] * 2
    assert len(examined) < 50_000


def test_notes_name_the_labels():
    assert read('"V1"\n"1" 5\n').notes == ["skipped line 1: a title or header", "skipped the column 1"]


@pytest.mark.parametrize("columns", [None, ["x", "y"]])
@pytest.mark.parametrize("labels", [None, [7, 3], ["a b", "##c"]])
@pytest.mark.parametrize("form", [{}, {"sep": "\t"}, {"sep": ";", "decimal": ","}, {"quoting": 1}])
def test_what_pandas_writes_is_read_or_refused_and_the_options_settle_it(columns, labels, form):
    for header, index in [(True, True), (True, False), (False, False)]:
        text = pd.DataFrame(MATRIX, labels, columns).to_csv(header=header, index=index, **form)
        assert dense(text, header=header, index_column=index).tolist() == MATRIX
        try:
            outcome = dense(text).tolist()
        except BadFileError as error:
            outcome = re.search("`(header|index_column)`", str(error)) and MATRIX
        assert outcome == MATRIX


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("top", ["", "é\n", "°C;µm\n", "ÄÖÜ ß;€\n", "# \u201cx\u201d\n"])
def test_encodings(encoding, top):
    for body, rows in (("1\u00a0000,5;2\u2019000\n", [[1000.5, 2000]]), ("83;25\n", [[83, 25]])):
        assert dense((top + body).encode(encoding)).tolist() == rows


@pytest.mark.parametrize("encoding", ["shift_jis", "gbk", "utf-8", "utf-16-le", "utf-16-be"])
def test_names_in_any_script_leave_the_numbers_alone(encoding):
    assert dense("名前,値\n猫,1\n犬,2\n".encode(encoding)).tolist() == [[1], [2]]


def test_a_byte_order_mark_outweighs_a_stray_byte():
    assert dense("1.5\n2\n".encode("utf-8-sig") + b"# caf\xe9\n").tolist() == [[1.5], [2]]


@pytest.mark.parametrize("shift", range(4))
def test_a_character_may_lie_across_the_end_of_the_head(shift):
    assert (dense(" " * shift + "\u22121\n" * 14_000) == -1).all()


@pytest.mark.parametrize(
    "row", ["1.5\n", "1.5\r\n\r\n", "1.5,\n", '"1.5","2"\n', "1,5;2\n", "1.5\t2\n", "é 1.5 2\n", "1.5," * 9]
)
def test_ordinary_rows_are_parsed_by_pyarrow_in_blocks(monkeypatch, row):
    from tilemul_workers._files import table

    slow, why_skipped = [], table._Table._why_skipped
    monkeypatch.setattr("tilemul_workers._files.text._BLOCK_CHARACTERS", 1000)
    monkeypatch.setattr(table._Table, "_why_skipped", lambda *line: slow.append(1) or why_skipped(*line))
    monkeypatch.setattr(table._Table, "_numbers", None)
    assert (dense(row * 5000)[:, 0] == 1.5).all()
    assert len(slow) < 1010  # those that tell the decimal mark


@pytest.mark.parametrize("top", ["", "%%MatrixMarket matrix array real general\n200000 1\n"])
def test_a_reading_stops_when_it_is_no_longer_wanted(top):
    checks = iter(range(3))

    def check_wanted():
        if next(checks, None) is None:
            raise InterruptedError("given up")

    with pytest.raises(InterruptedError, match="given up"):
        read(top + "1\n" * 200_000, check_wanted=check_wanted)

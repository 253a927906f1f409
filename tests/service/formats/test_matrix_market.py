import gzip

import numpy as np
import pytest
import scipy.io
import scipy.sparse

from tests.service.formats.samples import dense, read, saved
from tilemul._contract.csr import Csr
from tilemul._contract.errors import BadFileError, TooLargeError


def market(kind, *lines):
    return "\n".join([f"%%MatrixMarket matrix {kind}", *lines, ""])


@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric"])
@pytest.mark.parametrize("dtype", ["float64", "int64"])
@pytest.mark.parametrize("container", [np.asarray, scipy.sparse.coo_array])
def test_what_scipy_writes(container, dtype, symmetry):
    square = (np.random.default_rng(0).normal(size=(5, 5)) * 3).astype(dtype)
    matrix = {"general": square[:3], "symmetric": square + square.T}.get(symmetry, square - square.T)
    file = saved(scipy.io.mmwrite, container(matrix), symmetry=symmetry)
    assert isinstance(read(file).data, Csr) == (container is not np.asarray)
    for form in (file, gzip.compress(file), file.decode().encode("utf-16")):
        np.testing.assert_array_equal(dense(form), matrix, strict=True)


def test_free_format():
    banner = "\n%%matrixmarket MATRIX Coordinate REAL General\r\n"
    text = banner + "%\n\n  2 2 3\n\n1 1 4.\n%\n 2\t1  -1E0 \n2 2 1D1 % ten"
    assert dense(text).tolist() == [[4, 0], [-1, 10]]


def test_patterns_duplicates_stored_zeros_and_no_entries():
    assert dense(market("coordinate pattern symmetric", "2 2 2", "1 1", "2 1")).tolist() == [[1, 1], [1, 0]]
    assert dense(market("coordinate real symmetric", "2 2 1", "1 2 5")).tolist() == [[0, 5], [5, 0]]
    summed = read(market("coordinate integer general", "1 2 3", "1 1 2", "1 2 0", "1 1 3.0")).data
    assert summed.data.tolist() == [5, 0]
    assert dense(market("coordinate real general", "2 3 0")).tolist() == [[0] * 3] * 2
    assert dense(market("array real general", "0 3")).shape == (0, 3)


@pytest.mark.parametrize("batch_characters", range(1, 80, 6))
def test_lines_keep_their_numbers_across_batches(monkeypatch, batch_characters):
    monkeypatch.setattr("tilemul_workers._files.text._BLOCK_CHARACTERS", batch_characters)
    lines = ["% about", "", "3 1 3", "1 1 4", "", "", "2 1 5", "% more"]
    assert dense(market("coordinate real general", *lines, "3 1 6")).tolist() == [[4], [5], [6]]
    with pytest.raises(BadFileError, match="line 10: the row"):
        read(market("coordinate real general", *lines, "4 1 6"))


def test_integers_are_exact():
    assert dense(market("array integer general", "1 1", str(2**63 - 1))).item() == 2**63 - 1
    assert dense(market("array unsigned-integer general", "1 1", str(2**64 - 1))).item() == 2**64 - 1


@pytest.mark.parametrize(
    ("kind", "lines", "cause"),
    [
        ("coordinate real general", ["2 2 2", "1 1 1"], "declares 2 entries, and has 1"),
        ("coordinate real general", ["2 2 1", "1 1 1", "2 2 1"], "line 4: this entry is beyond"),
        ("coordinate real general", ["2 2 1", "1 1"], "line 3: an entry of this file needs 3"),
        ("coordinate real general", ["2 2 1", "1 1 1 1"], "line 3: an entry of this file needs 3"),
        ("coordinate real general", ["2 2 1", "1 1 1,5"], "line 3: '1,5' is not a number"),
        ("coordinate real general", ["2 2 1", "0 1 1"], "line 3: the row must be .* from 1 to 2"),
        ("coordinate real general", ["2 2 1", "1 4294967297 1"], "line 3: the column must be"),
        ("coordinate real general", ["2 2 1", "1.5 1 1"], "line 3: the row must be"),
        ("coordinate real general", ["2 2"], "line 2: expected the numbers of rows, columns, entries"),
        ("coordinate real general", ["-2 2 0"], "line 2: expected"),
        ("coordinate real general", ["9999999999 2 0"], r"below 2\*\*31"),
        ("coordinate real general", [], "ends before the line of sizes"),
        ("coordinate real symmetric", ["2 3 0"], "must be square"),
        ("coordinate real symmetric", ["2 2 2", "2 1 5", "1 2 5"], r"both entries \(2, 1\) and \(1, 2\)"),
        ("coordinate real skew-symmetric", ["2 2 1", "1 1 5"], "line 3: .* diagonal"),
        ("coordinate integer skew-symmetric", ["2 2 1", f"2 1 {-(2**63)}"], "line 3: .* negative"),
        ("coordinate complex general", ["1 1 1", "1 1 1 0"], "complex numbers"),
        ("coordinate real", ["1 1 0"], "needs general or symmetric"),
        ("array integer general", ["3 1", "1", "2.5", "3"], "line 4: the banner says integer"),
        ("array real general", ["2 2", "1", "2", "3"], "declares 4 entries, and has 3"),
        ("array pattern general", ["1 1"], "cannot be a pattern"),
    ],
)
def test_faults_are_named(kind, lines, cause):
    with pytest.raises(BadFileError, match=cause):
        read(market(kind, *lines))


@pytest.mark.parametrize(
    "text",
    [
        market("array real general", "1000000 1000000", "1"),
        market("coordinate real general", "5 5 1000000000000", "1 1 1"),
        market("coordinate real general", "1000000000 1000000000 1", "1 1 1"),
    ],
)
def test_a_huge_claim_is_refused(text):
    with pytest.raises(TooLargeError, match="claims"):
        read(text, max_bytes=64 << 30)


@pytest.mark.parametrize(
    ("name", "size", "entries", "total"),
    [
        ("west0067", 67, 294, 34.3087486),
        ("LFAT5", 14, 46, 12581499.907366),
        ("karate", 34, 156, 156),
        ("comments_full", 3, 9, 4.497),
        ("nist_ex1_freeformat_crlf", 5, 8, 33.335),
    ],
)
def test_published_files(published, name, size, entries, total):
    path = published / "mtx" / f"{name}.mtx"
    matrix = dense(path.read_bytes())
    assert (matrix.shape, np.count_nonzero(matrix)) == ((size, size), entries)
    assert matrix.sum() == pytest.approx(total, rel=1e-12)
    np.testing.assert_array_equal(matrix, scipy.sparse.coo_array(scipy.io.mmread(path)).toarray())


def test_float_is_real():
    assert dense(market("coordinate float general", "1 2 1", "1 2 0.5")).tolist() == [[0, 0.5]]

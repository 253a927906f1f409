"""A sparse side in bands gives the bits of compressed rows, whatever pieces it becomes."""

import numpy as np
import pytest
import scipy.sparse

from tests.workers.tiles import bits, kernels, name_of, run
from tests.workers.unpacking import pieces, unpack_shard
from tilemul_workers._engine.bands import band_lines
from tilemul_workers._engine.engine import Engine
from tilemul_workers._engine.forms import CsrRows, ShardLayout, pack_shard
from tilemul_workers._engine.tile import Tile
from tilemul_workers._ops.epilogue import Epilogue


def scattered(lines, depth, entries):
    """Some lines and some indices are far more common than others, and many lines are empty."""
    random = np.random.default_rng([lines, depth])
    places = [(size * random.random(entries) ** 3).astype(int) for size in (lines, depth)]
    return scipy.sparse.csr_array((random.standard_normal(entries), places), (lines, depth))


def stencil(side):
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return scipy.sparse.kronsum(line, line, format="csr")


def with_values(matrix, values):
    return scipy.sparse.csr_array(
        (np.resize(values, matrix.nnz), matrix.indices, matrix.indptr), matrix.shape
    )


VARIED = np.random.default_rng(0).standard_normal(997)
MATRICES = {
    "stencil": stencil(53),
    "varied stencil": with_values(stencil(53), VARIED),
    "both zeros": with_values(stencil(37), [0.0, -0.0, 0.0]),
    "blocks": scipy.sparse.block_diag([np.resize(VARIED, (61, 47))] * 19, format="csr"),
    "scattered": scattered(2501, 777, 9000),
    "pattern": with_values(scattered(2501, 777, 9000), [0.1]),
    "deep": scattered(70, 300_001, 2000),
    "one entry a piece": scipy.sparse.csr_array((VARIED[:5], ([0] * 5, np.arange(5) << 16)), (1, 2**18 + 1)),
    "mixed": scipy.sparse.vstack([stencil(40), scattered(700, 1600, 5000), stencil(40)], format="csr"),
    "empty": scipy.sparse.csr_array((130, 9)),
    "no depth": scipy.sparse.csr_array((3, 0)),
}


def rows_of(matrix):
    return CsrRows(matrix.data, matrix.indices.astype(np.int32), matrix.indptr.astype(np.int64))


def packed(matrix, dtype="float64", height=2048):
    layout = ShardLayout("bands", dtype, *matrix.shape, height, matrix.nnz)
    return layout, pack_shard(layout, rows_of(matrix))


@pytest.mark.parametrize("kernel", kernels("sparse_vector_f32", "sparse_vector_f64"), ids=name_of)
@pytest.mark.parametrize("name", MATRICES)
def test_bands_give_the_bits_of_compressed_rows(kernel, name):
    matrix, dtype = MATRICES[name], np.dtype(kernel.scheme.sums)
    vectors = np.random.default_rng(1).standard_normal((matrix.shape[1], 8)).astype(dtype)
    vectors[5:6, 0], vectors[6::9, 1] = np.nan, np.finfo(dtype).smallest_normal
    [plain, *_] = kernels(kernel.scheme.name.replace("_vector", ""), compiled=True)
    expected, engine = run(plain, rows_of(matrix), vectors), Engine(2)
    for count, height, transposed, scale in [
        *[(count, 2048, True, None) for count in (1, 2, 3, 4, 7, 8)],
        *[(1, 65_536, False, 3), (1, 64, False, None), (2, 64, False, None), (5, 65_536, True, 3)],
    ]:
        layout, shard = packed(matrix, dtype.name, height)
        epilogue = Epilogue(dtype, scale=scale and np.array([[scale]], dtype))
        where = range(count), range(matrix.shape[0])
        tile = Tile(kernel.scheme.name, None, (layout,), *where, epilogue, transposed, family=kernel.feature)
        result = engine.run(tile, [vectors[:, :count].T, shard])["result"]
        assert bits(result if transposed else result.T) == bits(expected[:, :count] * (scale or 1))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", MATRICES)
def test_a_shard_holds_its_lines_within_its_room(name, dtype):
    matrix = MATRICES[name].astype(dtype)
    for height in (64, 2048):
        layout, _ = packed(matrix, dtype, height)
        guarded = np.full(layout.nbytes + 64, 0x55, np.uint8)
        found = unpack_shard(layout, pack_shard(layout, rows_of(matrix), guarded))
        assert list(map(bits, found)) == list(map(bits, rows_of(matrix)))
        assert set(guarded[layout.nbytes :]) == {0x55}


@pytest.mark.parametrize(
    ("name", "diagonal", "one_value"),
    [
        ("stencil", {True}, {True}),
        ("varied stencil", {True}, {False}),
        ("scattered", {False}, {False}),
        ("pattern", {False}, {True}),
        ("mixed", {False, True}, {False, True}),
    ],
)
def test_structure_and_equal_values_are_found(name, diagonal, one_value):
    found = [piece for piece in pieces(*packed(MATRICES[name])) if len(piece.lines) > 1]
    assert {piece.is_diagonal for piece in found} == diagonal
    assert {len(piece.values) == 1 for piece in found} == one_value


def test_scattered_entries_follow_the_vector():
    [piece] = pieces(*packed(MATRICES["scattered"], height=4096))
    assert (np.diff(piece.indices) >= 0).all()


def test_bands_are_tall_only_where_that_saves_reading_the_vector():
    def height(lines, depth, entries):
        return band_lines(ShardLayout("bands", "float64", lines, depth, nonzeros=entries), 1)

    assert height(10**7, 1000, 10**8) == 2048 < height(10**7, 10**7, 10**8) <= 65_536
    assert height(4096, 10**7, 10**8) <= 512  # there are enough for several threads
    assert height(1000, 1000, 5000) >= 1000  # and one where a second thread would not pay

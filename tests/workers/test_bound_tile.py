import dataclasses
import itertools
import weakref

import numpy as np
import pytest

from tests.workers.test_dense import laid_out
from tilemul_workers._engine.engine import Engine
from tilemul_workers._engine.forms import pack_shard, panel_layout
from tilemul_workers._engine.tile import Tile
from tilemul_workers._ops.epilogue import Epilogue

WIDE = np.random.default_rng(0).integers(-9, 9, (70, 33))


def bound(scheme, wide_dtype, epilogue, rows, **fields):
    layout = panel_layout(wide_dtype, 33, 70)
    tile = Tile(scheme, None, (layout,), range(rows), range(33), epilogue, **fields)
    shard = pack_shard(layout, WIDE.T.astype(wide_dtype))
    job = Engine(2).bind(tile, [shard])
    return lambda a, out=None: job.run(dataclasses.replace(tile, rows=range(len(a))), [a, shard], out)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows", [1, 5])
def test_nothing_of_one_use_reaches_the_next(rows, transposed):
    tile = bound("f32", "float32", Epilogue(np.dtype("float32")), rows, transposed=transposed)
    random, results = np.random.default_rng(1), []
    for dtype, view, into in itertools.product(
        ["float32", "float16"], ["C", "F", "strided", "reversed"], range(4)
    ):
        a = random.integers(-9, 9, (rows, 70))
        expected = (a @ WIDE).T if transposed else a @ WIDE
        out = np.empty((len(expected), 99), np.float32)[:, : expected.shape[1]] if into == 2 else None
        results.append((tile(laid_out(a.astype(dtype), view), out)["result"], expected))
    for result, expected in results:
        assert result.tolist() == expected.tolist()


@pytest.mark.parametrize("bound_rows", [1, 7, 300, 3000])
def test_its_blocks_stretch_to_any_number_of_rows(bound_rows):
    tile = bound("f32", "float32", Epilogue(np.dtype("float32")), bound_rows)
    for rows in (1, 2, 9, 299, 301, 1000, 4001):
        a = np.random.default_rng(rows).integers(-9, 9, (rows, 70))
        assert (tile(a.astype(np.float32))["result"] == a @ WIDE).all()


def test_each_use_sums_its_own_rows_for_the_zero_points():
    epilogue = Epilogue(np.dtype("int32"), integer_sums=True, column_zero=np.array([[3]]))
    tile = bound("u8_s8", "int8", epilogue, 2)
    for a in np.random.default_rng(1).integers(0, 256, (3, 2, 70), np.uint8):
        assert tile(a)["result"].tolist() == (a @ (WIDE - 3)).tolist()


def test_it_keeps_neither_the_narrow_side_nor_the_result():
    tile = bound("f32", "float32", Epilogue(np.dtype("float32")), 2)
    for _ in range(2):
        a = np.ones((2, 70), np.float32)
        watched = [weakref.ref(a), weakref.ref(tile(a)["result"])]
        del a
        assert [reference() for reference in watched] == [None, None]

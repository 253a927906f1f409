import itertools
import json

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, strategies as st

from tilemul_workers._engine.layouts import pack, packed_shape, unpack
from tilemul_workers._engine.native import FEATURE_BITS, address, families, ffi, lib

AXES = {
    (False, False): (0, 2, 1, 3),
    (True, False): (0, 2, 3, 1),
    (False, True): (2, 0, 1, 3),
    (True, True): (2, 0, 3, 1),
}
WIDTHS = ["u1", "u2", "u4", "u8"]
GUARD = 0xA5


@pytest.fixture(scope="module", params=families())
def features(request):
    return frozenset({request.param})


def random_bits(shape, dtype):
    return np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def tiled(x, tile, flags, pad):
    padded = np.pad(
        x, [(0, -length % edge) for length, edge in zip(x.shape, tile, strict=True)], constant_values=pad
    )
    grid = padded.reshape(len(padded) // tile[0], tile[0], padded.shape[1] // tile[1], tile[1])
    return grid.transpose(AXES[flags])


def guarded(shape, dtype, steps, order="C"):
    """A strided view that starts at an odd address inside a buffer of guard bytes, and that buffer."""
    full = [
        length * abs(step) + margin for length, step, margin in zip(shape, steps, (1, 1, 0, 0), strict=False)
    ]
    buffer = np.full(int(np.prod(full)) * np.dtype(dtype).itemsize + 130, GUARD, np.uint8)
    whole = buffer[65:-65].view(dtype).reshape(full, order=order)
    return whole[tuple(slice(None, None, step) for step in steps)][tuple(map(slice, shape))], buffer


def assert_holds_only(view, buffer, expected):
    assert np.array_equal(view, expected)
    view[...] = np.full(8, GUARD, np.uint8).view(view.dtype)[0]
    assert (buffer == GUARD).all()


def check_both_ways(features, shape, dtype, tile, flags, steps=(1, 1), order="C", tile_steps=None):
    options = {"transpose_inner": flags[0], "transpose_outer": flags[1], "features": features}
    values = random_bits(shape, dtype)
    expected = tiled(values, tile, flags, pad=7)
    matrix, around_matrix = guarded(shape, dtype, steps, order)
    if tile_steps:
        tiles, around_tiles = guarded(expected.shape, dtype, tile_steps)
    else:
        flat, around_tiles = guarded([expected.size], dtype, [1])
        tiles = flat.reshape(expected.shape)
    matrix[...] = values
    assert pack(matrix, tile, pad=7, out=tiles, **options) is tiles
    matrix[...] = 0
    assert unpack(tiles, shape, out=matrix, **options) is matrix
    assert_holds_only(tiles, around_tiles, expected)
    assert_holds_only(matrix, around_matrix, values)


@pytest.mark.parametrize("dtype", WIDTHS)
def test_tiles_around_every_vector_width_with_ragged_edges(features, dtype):
    tiles = [(1, 1), (2, 2), (3, 5), (4, 4), (8, 1), (8, 8), (16, 1), (16, 2), (16, 4), (1, 48), (33, 17)]
    for tile, flags, order in itertools.product([*tiles, (32, 32), (64, 64)], AXES, "CF"):
        check_both_ways(features, (75, 133), dtype, tile, flags, order=order)


@pytest.mark.parametrize("dtype", WIDTHS)
def test_strides_that_need_gathers_and_scatters(features, dtype):
    for tile, flags, steps in itertools.product(
        [(1, 1), (4, 16), (9, 150)], AXES, [(2, 3), (-1, -1), (3, -2)]
    ):
        check_both_ways(features, (19, 301), dtype, tile, flags, steps)


@pytest.mark.parametrize("dtype", WIDTHS)
def test_matrices_of_many_cache_blocks(features, dtype):
    for tile, flags in [((1, 1), (False, True)), ((16, 1), (False, False)), ((8, 24), (True, True))]:
        check_both_ways(features, (515, 1030), dtype, tile, flags)


@pytest.mark.parametrize(
    ("dtype", "tile", "flags"),
    [
        ("u8", (32, 32), (True, True)),
        ("u4", (8, 8), (False, False)),
        ("u2", (16, 1), (False, True)),
        ("u1", (7, 33), (False, False)),
        ("u1", (1, 1), (False, False)),
    ],
)
def test_targets_so_large_that_they_are_streamed(dtype, tile, flags):
    shape = (211, 100_003 // np.dtype(dtype).itemsize)
    check_both_ways(frozenset(families()[:1]), shape, dtype, tile, flags)


STEP = st.sampled_from([1, 1, 1, 2, -1, -3])


@given(
    shape=st.tuples(st.integers(0, 140), st.integers(0, 140)),
    dtype=st.sampled_from(WIDTHS),
    tile=st.tuples(*[st.sampled_from([1, 2, 4, 8, 16]) | st.integers(1, 150)] * 2),
    flags=st.sampled_from(list(AXES)),
    steps=st.tuples(STEP, STEP),
    order=st.sampled_from("CF"),
    tile_steps=st.none() | st.tuples(STEP, STEP, st.just(1), st.sampled_from([1, 1, 1, 2])),
)
def test_any_shape_tile_and_strides(features, shape, dtype, tile, flags, steps, order, tile_steps):
    check_both_ways(features, shape, dtype, tile, flags, steps, order, tile_steps)


def test_a_broadcast_source(features):
    for line in (np.arange(40, dtype="i4"), np.arange(40, dtype="i4")[:, None], np.int32(5)):
        x = np.broadcast_to(line, (40, 40))
        assert np.array_equal(pack(x, (16, 8), features=features), tiled(x, (16, 8), (False, False), 0))


def test_strides_beyond_32_bit_gather_indices(features, tmp_path):
    stride = 2**29 + 4
    holes = np.memmap(tmp_path / "holes", np.uint8, "w+", shape=17 * stride)
    row = np.ndarray((1, 17), np.uint32, holes, strides=(0, stride))
    values = random_bits((1, 1, 1, 17), "u4")
    for view in (row, row[:, ::-1]):
        unpack(values, (1, 17), out=view, features=features)
        assert np.array_equal(view, values[0, 0])
        assert np.array_equal(pack(view, (1, 17), features=features), values)


def test_unpack_drops_whole_surplus_tiles(features):
    x = random_bits((64, 48), "u2")
    assert np.array_equal(unpack(pack(x, (8, 4)), (17, 5), features=features), x[:17, :5])


@pytest.mark.skipif(lib is None, reason="needs the compiled kernels")
def test_native_pack_pads_whole_surplus_tiles():
    x, tiles = random_bits((5, 3), "u2"), np.zeros((4, 3, 4, 2), "u2")
    fields = {"rows": 5, "columns": 3, "row_stride": 6, "column_stride": 2, "element_bytes": 2, "pad": 9}
    fields |= {"grid_rows": 4, "grid_columns": 3, "grid_row_stride": 48, "grid_column_stride": 16}
    fields |= {"tile_rows": 4, "tile_columns": 2, "features": FEATURE_BITS[families()[0]]}
    lib.tm_pack(ffi.new("tm_layout *", fields | {"matrix": address(x), "tiles": address(tiles)}))
    assert np.array_equal(unpack(tiles, (16, 6)), np.pad(x, [(0, 11), (0, 3)], constant_values=9))


@pytest.mark.parametrize("dtype", ["f2", ml_dtypes.bfloat16, "f4", ">f4", "f8"])
def test_floats_keep_their_bits_and_the_pad_takes_their_type(features, dtype):
    bits = random_bits((40, 63), f"u{np.dtype(dtype).itemsize}")
    tiles = pack(bits.view(dtype), (8, 8), transpose_inner=True, pad=-1.5, features=features)
    assert (tiles[:, -1, -1] == -1.5).all()
    assert unpack(tiles, (40, 63), transpose_inner=True, features=features).tobytes() == bits.tobytes()


def test_out_may_be_the_source(features):
    x = random_bits((32, 32), "u4")
    expected = x.T.copy()
    pack(x, (32, 32), transpose_inner=True, out=x[None, None], features=features)
    assert np.array_equal(x, expected)


def test_packed_shape_needs_no_memory():
    assert packed_shape((5, 9), (2**40, 4), transpose_inner=True, transpose_outer=True) == (3, 1, 4, 2**40)


BYTES = np.zeros((4, 4), np.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pack(BYTES[0], (2, 2)), "takes a 2-D array"),
        (lambda: pack(BYTES.astype(complex), (2, 2)), "not complex128"),
        (lambda: pack(BYTES.astype(object), (2, 2)), "not object"),
        (lambda: pack(BYTES, (2, 0)), "tile must be two integers from 1"),
        (lambda: pack(BYTES, (2, 2**63)), "tile must be two integers from 1"),
        (lambda: pack(BYTES, (2, 2.0)), "tile must be two integers"),
        (lambda: pack(BYTES, (2, 2, 2)), "tile must be two integers"),
        (lambda: pack(BYTES, (2, 2), pad=256), "pad 256 is not a value of uint8"),
        (lambda: pack(BYTES, (2, 2), pad=0.5), "pad 0.5 is not a value of uint8"),
        (lambda: pack(BYTES, (2, 2), pad=float("nan")), "pad nan is not a value of uint8"),
        (lambda: pack(BYTES.astype(bool), (2, 2), pad=2), "pad 2 is not a value of bool"),
        (lambda: pack(BYTES.astype("f2"), (2, 2), pad=1e6), "is not a value of float16"),
        (lambda: pack(BYTES, (2, 2), out=BYTES), r"out must be uint8 of shape \(2, 2, 2, 2\)"),
        (lambda: pack(BYTES, (2, 2), out=np.broadcast_to(np.uint8(0), (2, 2, 2, 2))), "read-only"),
        (lambda: unpack(BYTES, (4, 4)), "takes a 4-D array"),
        (lambda: unpack(BYTES[None, None], (4, -1)), "shape must be two integers from 0"),
        (lambda: unpack(BYTES[None, None], (4, 5)), "4 x 5 is larger than the 4 x 4"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def published_input_and_result(case):
    if "input" in case:
        return np.array(case["input"], "i1" if case["dtype"] == "i8" else "i4"), case["expected"]
    x = np.arange(np.prod(case["input_shape"]), dtype="i4").reshape(case["input_shape"])
    if case["op"] == "unpack":
        rows, columns = case["output_shape"]
        return x, x.transpose(case["oracle_permutation"]).reshape(128, 256)[:rows, :columns]
    padded = np.full((128, 256), case["padding_value"] or 0)
    padded[: x.shape[0], : x.shape[1]] = x
    return x, padded.reshape(4, 32, 16, 16).transpose(case["oracle_permutation"])


def test_the_values_that_iree_publishes(features, published):
    cases = json.loads((published / "iree_pack_unpack.json").read_text())
    for case in cases["literal"] + cases["generated"]:
        x, expected = published_input_and_result(case)
        inner, outer = case["inner_dims_pos"] == [1, 0], case["outer_dims_perm"] == [1, 0]
        options = {"transpose_inner": inner, "transpose_outer": outer, "features": features}
        if case["op"] == "pack":
            tile = case["inner_tiles"][:: -1 if inner else 1]
            result = pack(x, tile, pad=case["padding_value"] or 0, **options)
        else:
            result = unpack(x, case["output_shape"], **options)
        assert np.array_equal(result, expected), case["name"]

"""Prints, as JSON, a digest of one seeded product for each float kernel that this build can run.

The inputs come from integers alone, so they too are the same bits on every machine.
"""

import hashlib
import itertools
import json

import numpy as np

from tilemul._contract.quantized import Quantized
from tilemul_workers._engine.engine import Engine
from tilemul_workers._engine.forms import CsrRows, ShardLayout, pack_shard, panel_layout
from tilemul_workers._engine.groups import Grouping
from tilemul_workers._engine.kernel_table import KERNELS
from tilemul_workers._engine.native import FEATURES, families
from tilemul_workers._engine.rows import MAPS
from tilemul_workers._engine.schemes import GROUP_LINES
from tilemul_workers._engine.tile import Tile
from tilemul_workers._operands import norms
from tilemul_workers._ops.epilogue import Epilogue

ROWS, DEPTH, COLUMNS = 29, 1100, 131
GROUPINGS = [(4, 32, "float16", 0), (4, 16, "float32", 2), (8, None, "float32", 0), (8, 64, "float16", 1)]


def numbers(seed, shape, dtype):
    """Lines of many scales, some so small that they or their products are subnormal."""
    random = np.random.default_rng(seed)
    if dtype == "int8":
        return random.integers(-128, 128, shape, np.int8)
    exponents = random.choice([-52, -52, -56, -68, -180, -1100], (shape[0], 1))
    return np.ldexp(random.integers(-(2**52), 2**52, shape).astype(np.float64), exponents).astype(dtype)


def quantized_sides(bits, group_size, scale_type, extras):
    random, groups = np.random.default_rng(6), (COLUMNS, -(-DEPTH // (group_size or DEPTH)))
    zero_points, offsets = random.integers(0, 2**bits, groups), numbers(7, groups, "float32")
    weights = Quantized(
        random.integers(0, 2**bits, (COLUMNS, DEPTH)) - 2 ** (bits - 1) * (not extras),
        numbers(8, groups, scale_type),
        *(zero_points, offsets)[:extras],
        bits=bits,
        group_size=group_size,
    )
    layout = ShardLayout("groups", "float32", COLUMNS, DEPTH, GROUP_LINES, grouping=Grouping.of(weights))
    return None, layout, [numbers(1, (ROWS, DEPTH), "float32"), pack_shard(layout, weights)]


def sides(scheme):
    """The layouts and the buffers of a tile."""
    narrow, wide = numbers(1, (ROWS, DEPTH), scheme.narrow), numbers(2, (COLUMNS, DEPTH), scheme.wide)
    if scheme.kind == "dense":
        layout = panel_layout(scheme.wide, COLUMNS, DEPTH)
        return None, layout, [narrow, pack_shard(layout, wide)]
    rows, columns = np.nonzero(numbers(3, narrow.shape, "int8") > 64)
    entries = CsrRows(narrow[rows, columns], columns, np.searchsorted(rows, np.arange(ROWS + 1)))
    if scheme.kind == "bands":
        layout = ShardLayout("bands", scheme.wide, ROWS, DEPTH, 64, len(rows))
        return None, layout, [wide, pack_shard(layout, entries)]
    sparse = ShardLayout("csr", scheme.narrow, ROWS, DEPTH, nonzeros=len(rows))
    layout = ShardLayout("columns", scheme.wide, COLUMNS, DEPTH, 64)
    return sparse, layout, [pack_shard(sparse, entries), pack_shard(layout, wide)]


def digest(kernel):
    return digest_of(kernel, *sides(kernel.scheme))


def quantized_digest(kernel):
    return " ".join(digest_of(kernel, *quantized_sides(*grouping)) for grouping in GROUPINGS)


def digest_of(kernel, narrow, wide, buffers):
    scheme, total = kernel.scheme, hashlib.sha256()
    engine = Engine(2, frozenset({kernel.feature, kernel.target.family}))
    scale, bias = (numbers(seed, (wide.lines, 1), scheme.sums).T for seed in (4, 5))
    epilogues = [Epilogue(np.dtype(scheme.sums), takes_root=scheme.differences)] + [
        Epilogue(np.dtype(dtype), scale=scale, bias=bias, low=-9.0, high=9.0)
        for dtype in (scheme.sums, "float16", "bfloat16")
    ]
    for rows in (1, 3, 8 if scheme.kind == "bands" else ROWS):
        for epilogue in epilogues:
            tile = Tile(
                scheme.name,
                narrow,
                (wide,),
                range(rows),
                range(wide.lines),
                epilogue,
                family=kernel.target.family,
            )
            own = buffers if narrow else [buffers[0][:rows], *buffers[1:]]
            total.update(engine.run(tile, own)["result"].tobytes())
    return total.hexdigest()[:16]


def norms_digest():
    total = hashlib.sha256()
    for dtype, in_runs in itertools.product(("float32", "float64"), (True, False)):
        for array in norms.of_dense(numbers(11, (ROWS, DEPTH), dtype), norms.Summing(dtype, in_runs)):
            total.update(array.tobytes())
    return total.hexdigest()[:16]


def row_results(rows):
    """What each row function gives, on sizes that leave a tail after every family's vectors."""
    wide = np.ldexp(numbers(9, (1, 4001), "int8"), np.arange(4001) % 277 - 156, dtype=np.float32)
    x = numbers(10, (2, 4, 37, 43), "int8") / np.float32(23)
    values = np.concatenate([wide.ravel(), x.ravel() * 9, np.float32([np.inf, -np.inf, -0.0])])
    yield from (rows.map(name, values) for name in MAPS)
    yield rows.power(values, values[::-1])
    yield rows.power(np.abs(x), x[::-1])
    for option in (False, True):
        yield rows.normalize(x, (43,), x[0, 0, 0], x[0, 0, 1], 1e-5, centres=option)
        yield rows.softmax(x, takes_log=option)
        yield from (rows.sum(x, axes, averages=option) for axes in [(3,), (2,), (0, 3)])
        for mask in (None, x[..., :37] > -3, x[..., :37]):
            yield rows.attend(x, x[:, :2, ::-1], x[:, 2:], mask, 0.03, is_causal=option)
    yield rows.matmul(x, x.mT)


def row_digest(family):
    total = hashlib.sha256()
    for result in row_results(Engine(2, frozenset({family})).rows):
        total.update(
            np.where(np.isnan(result), np.float32(np.nan), result).tobytes()
        )  # a NaN's sign may differ
    return total.hexdigest()[:16]


def promises_same_bits(kernel):
    is_float = kernel.scheme.sums.startswith("float")
    return is_float and kernel.target.family != "numpy" and kernel.instruction != "bf16_pairs"


def main():
    kernels = [kernel for kernel in KERNELS if kernel.feature in FEATURES and promises_same_bits(kernel)]
    # Two sparse sides take tiles of another kind. Their tests hold each family to one fused reference.
    kernels = [kernel for kernel in kernels if kernel.scheme.sparse_sides < 2]
    digests = [(k.name, k.scheme.name, digest(k)) for k in kernels if k.scheme.kind != "groups"]
    digests += [
        (f"{k.name}, quantized", f"{k.scheme.name}, quantized", quantized_digest(k))
        for k in kernels
        if k.scheme.reads_groups
    ]
    digests += [(f"{family} rows", "rows", row_digest(family)) for family in families() if family != "numpy"]
    digests += [("norms", "norms", norms_digest())] if kernels else []
    print(json.dumps({"features": sorted(FEATURES), "digests": digests}))


if __name__ == "__main__":
    main()

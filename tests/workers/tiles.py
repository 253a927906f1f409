"""Builds tiles from plain matrices, so that the engine is tested without a service."""

import functools

import numpy as np

from tests.gpu import device
from tilemul._contract.quantized import Quantized
from tilemul_workers._engine.engine import Engine
from tilemul_workers._engine.forms import CsrRows, Framed, ShardLayout, pack_shard, panel_layout
from tilemul_workers._engine.groups import Grouping
from tilemul_workers._engine.kernel_table import GPU, GPU_FEATURES, KERNELS
from tilemul_workers._engine.native import FEATURES
from tilemul_workers._engine.schemes import GROUP_LINES, SPARSE_PANEL_LINES
from tilemul_workers._engine.tile import Tile
from tilemul_workers._ops.epilogue import Epilogue
from tilemul_workers._ops.outputs import DENSE


def kernels(*schemes, compiled=False):
    """Every kernel of these schemes that this machine runs, not only the best of each family."""
    return [
        kernel
        for kernel in KERNELS
        if kernel.scheme.name in schemes
        and kernel.feature in (FEATURES | GPU_FEATURES if device.IS_THOROUGH else FEATURES)
        and not (compiled and kernel.feature == "numpy")
    ]


def name_of(kernel):
    return kernel.name


@functools.lru_cache(maxsize=8)
def _engine(kernel, threads):
    if kernel.target.device is GPU:
        return device.engine()
    return Engine(threads, frozenset({kernel.feature, kernel.target.family}))


def _wide_layout(kernel, lines, all_lines, frame):
    scheme = kernel.scheme
    if isinstance(lines, Quantized):
        return ShardLayout("groups", "float32", *lines.shape, GROUP_LINES, grouping=Grouping.of(lines))
    if kernel.target.device is GPU:
        return ShardLayout(kernel.forms[1], lines.dtype.name, *lines.shape, 16)
    if scheme.kind == "scan" or frame:
        form, prefix = "centred" if scheme.differences else "scan", len(frame.get("axes", ()))
        return ShardLayout(form, lines.dtype.name, *lines.shape, 16, prefix=prefix)
    if scheme.kind == "sparse":
        width = next((width for width in SPARSE_PANEL_LINES if width >= all_lines), 64)
        return ShardLayout("columns", scheme.wide, *lines.shape, width)
    return panel_layout(scheme.wide, *lines.shape)


def run(kernel, a, b, epilogue=None, *, threads=2, shard_lines=128, top_k=DENSE, frame=None, **fields):
    """`a @ b`, with `b` cut into several shards. `a` is an array, or `CsrRows` for a sparse kernel.

    With a `frame`, which has a centre or axes, `b` is packed for a scan whatever the kernel.
    """
    scheme = kernel.scheme
    pieces = [b.T[start : start + shard_lines] for start in range(0, b.shape[1], shard_lines)]
    wide = tuple(_wide_layout(kernel, lines, b.shape[1], frame or {}) for lines in pieces)
    pieces = [Framed(lines, **frame) for lines in pieces] if frame else pieces
    shards = [pack_shard(layout, lines) for layout, lines in zip(wide, pieces, strict=True)]
    narrow, rows = None, len(a)
    if isinstance(a, CsrRows):
        rows = len(a.indptr) - 1
        narrow = ShardLayout("csr", scheme.narrow, rows, len(b), nonzeros=len(a.data))
        a = pack_shard(narrow, a)
    epilogue = epilogue or Epilogue(np.dtype(scheme.sums))
    tile = Tile(
        scheme.name, narrow, wide, range(rows), range(b.shape[1]), epilogue, output_kind=top_k, **fields
    )
    arrays = _engine(kernel, threads).run(tile, [a, *shards])
    return arrays.get("result", arrays)


def bits(array):
    """For comparing floats exactly. A NaN's payload is not promised, so all NaNs become one."""
    array = np.array(array)
    if array.dtype.kind not in "biu":
        array[np.isnan(array)] = np.nan
    return array.view(f"u{array.itemsize}").tolist()


def assert_is_stable_sort(found, full, top):
    sign = -1 if top.largest else 1
    rows = (full if full.dtype.kind in "iu" else full.astype(np.float64)).tolist()
    order = [
        sorted(range(len(row)), key=lambda at: (True, 0) if row[at] != row[at] else (False, sign * row[at]))[
            : top.k
        ]
        for row in rows
    ]
    assert found["indices"].tolist() == order
    assert bits(found["values"]) == bits(np.take_along_axis(full, np.array(order), axis=1))

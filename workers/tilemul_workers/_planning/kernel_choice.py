"""The first half of planning: a product's wide side, its kernel, and each side's packed form and shards."""

import dataclasses
from typing import NamedTuple

import numpy as np

from tilemul._contract.content_id import content_id
from tilemul._contract.dtypes import DTYPES, Array, DType, is_float
from tilemul._contract.errors import InvalidRequestError
from tilemul_workers._cache.packed_side import Conversion, PackedSide
from tilemul_workers._cache.sharding import dense_sharding, sparse_sharding
from tilemul_workers._engine.bands import MOST_VECTORS
from tilemul_workers._engine.dispatch import Needs, choose, kernel_for, why_none
from tilemul_workers._engine.kernel_table import Kernel
from tilemul_workers._engine.schemes import GROUP_DEPTH
from tilemul_workers._planning.cache_policy import decide
from tilemul_workers._planning.plan import Plan
from tilemul_workers._planning.sparse_pairs import a_is_listed, pruning_refusal, row_products, row_work
from tilemul_workers._planning.statistics import Statistics
from tilemul_workers._product.product import Product, Side

_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_MIN_UNCACHED_SCAN_ROWS = 2048  # making the 8-bit copy costs as much as multiplying about 1,000
_BANDS_SCHEMES = {"float32": "sparse_vector_f32", "float64": "sparse_vector_f64"}
_MIN_SCAN_DEPTH = 32
_MIN_SCAN_COLUMNS_PER_K = 512


class _Range(NamedTuple):
    """Bounds on an integer side's values."""

    low: int
    high: int
    magnitude: int  # with the zero point removed

    @property
    def fits_byte(self) -> bool:
        return self.low >= -128 and self.high <= (127 if self.low < 0 else 255)


def _bands_refusal(product: Product, features: frozenset[str], *, has_room: bool) -> str | None:
    """Why a lone sparse operand is not packed in bands, as the wide side, if it is not."""
    sparse, dense = (product.a, product.b) if product.a.is_sparse else (product.b, product.a)
    if not sparse.is_sparse or dense.is_sparse or dense.lines > MOST_VECTORS:
        return f"it multiplies a sparse operand by at most {MOST_VECTORS} vectors"
    if not sparse.is_reused or not has_room:
        return "the sparse operand is not cached, so sorting its entries would not pay"
    if kernel_for(_BANDS_SCHEMES.get(product.sums, ""), product.options.kernel, features) is None:
        return "it needs float sums and a compiled kernel"
    return None


def _a_is_wide(product: Product, *, in_bands: bool) -> bool:
    """The wide side is the one that is packed into panels, so the reused operand takes it."""
    a, b = product.a, product.b
    if a.is_sparse and b.is_sparse:
        return a_is_listed(product)
    if a.is_sparse or b.is_sparse:
        return a.is_sparse if in_bands else b.is_sparse
    if not (a.is_reused and b.is_reused):
        return a.is_reused
    if product.sums != "integer" and 1 in (a.matrix.dtype.itemsize, b.matrix.dtype.itemsize):
        return a.matrix.dtype.itemsize == 1  # only the wide side stays 8-bit in the cache
    return a.lines > 4 * b.lines and not product.output_kind.selects


def _range(side: Side, statistics: Statistics) -> _Range:
    low, high = statistics.value_range(side)
    zero = side.zero_point
    least, most = (0, 0) if zero is None or not zero.size else (int(zero.min()), int(zero.max()))
    if max(high, high - least) >= 2**63 or low - most < -(2**63):
        less = "" if zero is None else ", less its zero point,"
        raise InvalidRequestError(f"{side.name}{less} holds a value outside int64; convert it to float64")
    return _Range(low, high, max(high - least, most - low))


def suits_scan(dtype: DType, lines: int, depth: int, k: int) -> bool:
    """Whether a plain top-k scans a cached matrix of this type and size."""
    return (
        is_float(dtype) and _MIN_SCAN_DEPTH <= depth <= GROUP_DEPTH and lines >= _MIN_SCAN_COLUMNS_PER_K * k
    )


def _scan_refusal(product: Product, wide: Side, has_room: bool) -> str | None:
    """Why the 8-bit scan cannot serve, if it cannot."""
    if not product.output_kind.selects:
        return "neither top_k nor a threshold was asked for"
    scale, bias, kept = product.epilogue.scale, product.epilogue.bias, product.output_kind.kept(wide.lines)
    is_cached = wide.is_reused and wide.policy in ("auto", "always")
    reasons = {
        "the searched matrix is not float": not is_float(wide.matrix.dtype),
        "the searched matrix is not always cached, so its 8-bit copy would not pay": (
            wide is not product.b
            or (product.a.lines < _MIN_UNCACHED_SCAN_ROWS and not is_cached)
            or product.items > 1
        ),
        "the cache has no room for an 8-bit copy": not has_room,
        f"the depth is outside {_MIN_SCAN_DEPTH} to {GROUP_DEPTH}": (
            not _MIN_SCAN_DEPTH <= wide.depth <= GROUP_DEPTH
        ),
        "k is too large a share of the columns": wide.lines < _MIN_SCAN_COLUMNS_PER_K * kept,
        "a scale is not positive and finite": (
            scale is not None and not (np.isfinite(scale) & (scale > 0)).all()
        ),
        "a bias is not finite": bias is not None and not np.isfinite(bias).all(),
        "a GPU's scan takes no scale or bias by column": (
            product.options.kernel == "cuda" and product.epilogue.varies_by_column
        ),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _conversion(
    side: Side, dtype: str, values: _Range | None, items: int, *, as_bytes: bool
) -> tuple[Conversion, Array | None]:
    """How a side reaches this type, and the zero points, as a column, that are left for the epilogue.

    8-bit kernels take zero points in their epilogue. For the others they are subtracted beforehand.
    """
    zero = side.zero_point
    if not as_bytes or values is None:
        if zero is not None and zero.size not in (1, side.lines):  # each item's lines are padded
            zero = np.tile(np.pad(zero, (0, side.lines // items - zero.size)), items)
        return Conversion(dtype, shift=zero), None
    moved = 128 * (values.low < 0) if dtype == "uint8" else -128 * (values.high > 127)
    left = np.array([[moved]]) if zero is None else zero[:, None] + moved
    return Conversion(dtype, flips_sign_bit=bool(moved)), left if left.any() else None


def _types_as_read(kernel: Kernel, needs: Needs) -> tuple[str, str]:
    """The types in which the narrow and the wide side are packed."""
    scheme = kernel.scheme
    if scheme.kind == "scan":  # it keeps the originals, and makes its own 8-bit copies
        return needs.sums, needs.wide
    widens_natively = scheme.kind == "dense" and is_float(DTYPES[needs.narrow])
    return needs.narrow if widens_natively else scheme.narrow, scheme.wide


def choose_kernel(
    product: Product, features: frozenset[str], statistics: Statistics, shard_bytes: int, *, may_scan: bool
) -> Plan:
    """A plan that has no tiles yet, and caches what the two sides' policies ask for."""
    bands_refusal = _bands_refusal(product, features, has_room=may_scan)
    transposed = _a_is_wide(product, in_bands=bands_refusal is None)
    narrow, wide = (product.b, product.a) if transposed else (product.a, product.b)
    epilogue = product.epilogue.transposed() if transposed else product.epilogue
    ranges = {
        side: _range(side, statistics)
        for side in (narrow, wide)
        if side.matrix.dtype.kind in "biu"
        and (product.sums == "integer" or side.matrix.dtype.itemsize == 1 or side.zero_point is not None)
    }
    fits_bytes, largest_sum = False, 0
    if product.sums == "integer":
        fits_bytes = all(
            values.fits_byte and (side.matrix.dtype.itemsize == 1 or side.zero_point is None)
            for side, values in ranges.items()
        )
        terms = min(map(statistics.longest_line, (narrow, wide))) if wide.is_sparse else wide.depth
        # At least one term of each, so that every value is itself exact in the type that holds the sums.
        largest_sum = max(ranges[narrow].magnitude, 1) * max(ranges[wide].magnitude, 1) * max(terms, 1)
        bias = 0 if epilogue.bias is None else np.abs(epilogue.bias.astype(np.float64)).max(initial=0)
        epilogue = dataclasses.replace(epilogue, fits_int32=bool(largest_sum + bias < 2**31))
    products = row_products(narrow, wide, statistics) if narrow.is_sparse and wide.is_sparse else None
    needs = Needs(
        product.sums,
        _NAMES[narrow.matrix.dtype],
        _NAMES[wide.matrix.dtype],
        narrow.is_sparse + wide.is_sparse,
        fits_bytes,
        largest_sum.bit_length(),
        _scan_refusal(product, wide, may_scan)
        if products is None
        else pruning_refusal(product, products, largest_sum, statistics, has_room=may_scan),
        product.options.mode == "fast",
        product.options.kernel,
        epilogue.takes_root,
        bands_refusal=bands_refusal,
    )
    kernel = choose(needs, features)
    if kernel is None:
        raise InvalidRequestError(f"kernel={needs.family!r} cannot serve: {why_none(needs, features)}")

    scheme, items, (narrow_type, wide_type) = kernel.scheme, product.items, _types_as_read(kernel, needs)
    into_rows, row_zero = _conversion(
        narrow, narrow_type, ranges.get(narrow), items, as_bytes=scheme.name == "u8_s8"
    )
    into_panels, column_zero = _conversion(
        wide, wide_type, ranges.get(wide), items, as_bytes=wide_type == "int8"
    )
    if ranges:
        column_zero = None if column_zero is None else column_zero.T
        epilogue = dataclasses.replace(epilogue, row_zero=row_zero, column_zero=column_zero)
    narrow_form, wide_form = kernel.forms
    if product.options.metric == "cosine":
        wide_form = "unit_ranked" if wide_form == "ranked" else wide_form
        row_norm, column_norm = (statistics.inverse_norms(side, product.real_type) for side in (narrow, wide))
        epilogue = dataclasses.replace(epilogue, row_norm=row_norm[:, None], column_norm=column_norm[None])
    # A sparse sum is one chain, and a part of a huge sum may overflow int64 where the whole does not.
    group_depth = GROUP_DEPTH if scheme.kind == "dense" and needs.sum_bits < 64 else max(wide.depth, 1)
    shard_bytes = shard_bytes if items == 1 else 1 << 40

    def packed(side: Side, form: str, conversion: Conversion, cached: bool, reason: str) -> PackedSide:
        segments, dtype = side.segments, conversion.dtype
        if side.is_sparse:
            starts = statistics.line_starts(side)
            sharding = sparse_sharding(form, dtype, starts, side.depth, shard_bytes, narrow.lines)
        else:
            lines = tuple(segment.lines for segment in segments)
            sharding = dense_sharding(form, dtype, lines, side.depth, group_depth, shard_bytes)
        matrices = tuple(segment.matrix for segment in segments)
        ids = tuple(each.stored_id or (content_id(each.plain) if cached else None) for each in segments)
        return PackedSide(
            side.name,
            matrices,
            ids,
            side.transposed,
            side.item,
            form,
            conversion,
            sharding,
            cached,
            reason,
            side.picked,
            statistics.centre(side) if form.endswith("centred") else None,
        )

    return Plan(
        kernel,
        needs,
        packed(narrow, narrow_form, into_rows, *decide(narrow, wide.lines, kernel.columns(kernel.rows))),
        packed(wide, wide_form, into_panels, *decide(wide, narrow.lines, kernel.rows)),
        transposed,
        epilogue,
        product.output_kind,
        product.mask,
        items,
        product.item_columns,
        product.options.traversal,
        None
        if products is None
        else row_work(product, kernel, products, statistics.line_starts(narrow), wide.lines),
    )

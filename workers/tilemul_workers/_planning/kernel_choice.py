"""The first half of planning: a product's wide side, its kernel, and each side's packed form and shards."""

from typing import Any

from tilemul._contract.dtypes import DTYPES, DType, is_float
from tilemul._contract.errors import InvalidRequestError
from tilemul_workers._cache.packed_side import PackedSide
from tilemul_workers._cache.sharding import dense_sharding, in_one_piece, sparse_sharding
from tilemul_workers._engine.bands import MOST_VECTORS
from tilemul_workers._engine.dispatch import Needs, choose, kernel_for, why_none
from tilemul_workers._engine.kernel_table import Kernel
from tilemul_workers._engine.schemes import GROUP_DEPTH
from tilemul_workers._operands.quantized import QuantizedSide
from tilemul_workers._operands.side import Conversion, Side
from tilemul_workers._planning.cache_policy import decide
from tilemul_workers._planning.facts import Integers, facts_of
from tilemul_workers._planning.plan import ExecutionPlan, Reading
from tilemul_workers._planning.sparse_pairs import row_work
from tilemul_workers._product.product import Product

_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_MIN_UNCACHED_SCAN_ROWS = 2048  # making the 8-bit copy costs as much as multiplying about 1,000
_BANDS_SCHEMES = {"float32": "sparse_vector_f32", "float64": "sparse_vector_f64"}
_MOST_NARROW_VECTORS = 4
_FLOAT64_BITS = 53
_MIN_SCAN_DEPTH = 32
# A scan saves on each column, and pays for each of the k best: some exact scores, and a cost that does not
# grow with the depth. These give the columns for each at which it gains. With few rows it gains sooner.
_COLUMNS_FOR_SCORING, _ELEMENTS_FOR_KEEPING, _ENOUGH_COLUMNS = 90, 23_000, 256


def _bands_refusal(product: Product, features: frozenset[str], *, has_room: bool) -> str | None:
    """Why a lone sparse operand is not packed in bands, as the wide side, if it is not."""
    sparse, dense = (product.a, product.b) if product.a.is_sparse else (product.b, product.a)
    if not sparse.is_sparse or dense.is_sparse or dense.lines > MOST_VECTORS:
        return f"it multiplies a sparse operand by at most {MOST_VECTORS} vectors"
    if not sparse.is_reused or not has_room:
        return "the sparse operand is not cached, so sorting its entries would not pay"
    if kernel_for(_BANDS_SCHEMES.get(product.signature.sums, ""), product.options.kernel, features) is None:
        return "it needs float sums and a compiled kernel"
    return None


def _a_is_wide(product: Product, *, in_bands: bool) -> bool:
    """The wide side is the one that is packed into panels, so the reused operand takes it."""
    a, b = product.a, product.b
    if a.is_sparse and b.is_sparse:
        return facts_of(product).a_is_listed
    if a.is_sparse or b.is_sparse:
        return a.is_sparse if in_bands else b.is_sparse
    if a.has_groups or b.has_groups:  # only the wide side stays quantized
        return not b.has_groups
    if not (a.is_reused or b.is_reused):  # a vector would leave most of a panel empty
        is_plain = not (product.batch or product.output_kind.selects)
        return is_plain and b.lines <= _MOST_NARROW_VECTORS and a.lines > 16 * _MOST_NARROW_VECTORS
    if not (a.is_reused and b.is_reused):
        return a.is_reused
    if product.signature.sums != "integer" and 1 in (a.matrix.dtype.itemsize, b.matrix.dtype.itemsize):
        return bool(a.matrix.dtype.itemsize == 1)  # only the wide side stays 8-bit in the cache
    return a.lines > 4 * b.lines and not product.output_kind.selects


def _keeps_few(lines: int, depth: int, k: int) -> bool:
    return lines >= k * min(_ENOUGH_COLUMNS, _COLUMNS_FOR_SCORING + _ELEMENTS_FOR_KEEPING // max(depth, 1))


def suits_scan(dtype: DType, lines: int, depth: int, k: int) -> bool:
    """Whether a plain top-k scans a cached matrix of this type and size."""
    return is_float(dtype) and _MIN_SCAN_DEPTH <= depth <= GROUP_DEPTH and _keeps_few(lines, depth, k)


def _scan_refusal(product: Product, wide: Side[Any], has_room: bool) -> str | None:
    """Why the 8-bit scan cannot serve, or for two sparse sides pruning, if it cannot."""
    if product.signature.sparse_sides == 2:
        return facts_of(product).refusal or (None if has_room else "the cache has no room for the bounds")
    if not product.output_kind.selects:
        return "neither top_k nor a threshold was asked for"
    kept = product.output_kind.kept(wide.lines)
    is_cached = wide.is_reused and wide.policy in ("auto", "always")
    reasons = {
        "the searched matrix is not float": not is_float(wide.matrix.dtype),
        "the searched matrix is quantized": isinstance(wide, QuantizedSide),
        "the searched matrix is not always cached, so its 8-bit copy would not pay": (
            wide is not product.b
            or (product.a.lines < _MIN_UNCACHED_SCAN_ROWS and not is_cached)
            or product.items > 1
        ),
        "the cache has no room for an 8-bit copy": not has_room,
        f"the depth is outside {_MIN_SCAN_DEPTH} to {GROUP_DEPTH}": (
            not _MIN_SCAN_DEPTH <= wide.depth <= GROUP_DEPTH
        ),
        "k is too large a share of the columns": not _keeps_few(wide.lines, wide.depth, kept),
        "a GPU's scan takes no scale or bias by column": (
            product.options.kernel == "cuda" and facts_of(product).varies_by_column
        ),
    }
    return next((reason for reason, holds in reasons.items() if holds), facts_of(product).refusal)


def _conversion(dtype: str, values: Integers | None, *, as_bytes: bool) -> Conversion:
    """How a side reaches this type. Only 8-bit kernels leave zero points to their epilogue."""
    if not as_bytes or values is None:
        return Conversion(dtype, subtracts_zero_point=True)
    return Conversion(dtype, 128 * values.has_negatives if dtype == "uint8" else -128 * values.passes_int8)


def _types_as_read(kernel: Kernel, needs: Needs) -> tuple[str, str]:
    """The types in which the narrow and the wide side are packed."""
    scheme = kernel.scheme
    if scheme.kind == "scan":  # it keeps the originals, and makes its own 8-bit copies
        return needs.sums, needs.wide
    if scheme.kind == "groups":  # it quantizes the rows as it goes
        return needs.narrow if is_float(DTYPES[needs.narrow]) else "float32", needs.wide
    widens_natively = scheme.kind == "dense" and is_float(DTYPES[needs.narrow])
    return needs.narrow if widens_natively else scheme.narrow, scheme.wide


def choose_kernel(
    product: Product, features: frozenset[str], shard_bytes: int, *, may_scan: bool
) -> ExecutionPlan:
    """A plan that has no tiles yet, and caches what the two sides' policies ask for."""
    facts, bands_refusal = facts_of(product), _bands_refusal(product, features, has_room=may_scan)
    transposed = _a_is_wide(product, in_bands=bands_refusal is None)
    narrow, wide = (product.b, product.a) if transposed else (product.a, product.b)
    cosine = product.signature.cosine
    is_rounded = cosine is not None and facts.sum_bits > _FLOAT64_BITS  # no cosine overflows
    needs = Needs(
        "float64" if is_rounded else product.signature.sums,
        _NAMES[narrow.matrix.dtype],
        _NAMES[wide.matrix.dtype],
        product.signature.sparse_sides,
        facts.fits_bytes,
        0 if is_rounded else facts.sum_bits,
        _scan_refusal(product, wide, may_scan),
        product.options.mode == "fast" and not cosine,  # its norms are summed in the fixed order
        product.options.kernel,
        product.epilogue.takes_root,
        bands_refusal=bands_refusal,
        quantizes_rows=product.options.quantize_activations,
    )
    kernel = choose(needs, features)
    if kernel is None:
        raise InvalidRequestError(f"kernel={needs.family!r} cannot serve: {why_none(needs, features)}")
    scheme, (narrow_type, wide_type) = kernel.scheme, _types_as_read(kernel, needs)
    narrow_values, wide_values = (facts.b, facts.a) if transposed else (facts.a, facts.b)
    grouping = wide.grouping if scheme.reads_groups else None
    reading = Reading(
        transposed,
        _conversion(narrow_type, narrow_values, as_bytes=scheme.name == "u8_s8")._replace(cosine=cosine),
        _conversion(wide_type, wide_values, as_bytes=wide_type == "int8")._replace(
            keeps_groups=bool(grouping), cosine=cosine
        ),
        facts.fits_int32,
        needs.sums == "integer",
    )
    narrow_form, wide_form = kernel.forms
    if grouping:
        wide_form = "groups"
    if wide_form == "ranked" and cosine:
        wide_form = "unit_ranked"
    # A sparse sum is one chain, and a part of a huge sum may overflow int64 where the whole does not.
    group_depth = GROUP_DEPTH if scheme.kind == "dense" and needs.sum_bits < 64 else max(wide.depth, 1)

    def packed(side: Side[Any], form: str, conversion: Conversion, cached: bool, reason: str) -> PackedSide:
        segments, dtype = side.segments, conversion.dtype
        if product.batch:
            form = "unpacked" if form == "panels" else form
            sharding = in_one_piece(form, dtype, side.lines, side.depth)
        elif (starts := side.line_starts()) is not None:
            sharding = sparse_sharding(form, dtype, starts, side.depth, shard_bytes, narrow.lines)
        else:
            lines = tuple(segment.lines for segment in segments)
            kept = grouping if side is wide else None
            sharding = dense_sharding(form, dtype, lines, side.depth, group_depth, shard_bytes, kept)
        ids = tuple(each.cache_id() if cached else each.operand.stored_id for each in segments)
        centre = side.centre() if form.endswith("centred") else None
        return PackedSide(side, ids, form, conversion, sharding, cached, reason, centre)

    return ExecutionPlan(
        product,
        kernel,
        needs,
        reading,
        packed(narrow, narrow_form, reading.narrow, *decide(narrow, wide.lines, kernel.columns(kernel.rows))),
        packed(wide, wide_form, reading.wide, *decide(wide, narrow.lines, kernel.rows)),
        row_work(product, kernel, narrow, wide) if needs.sparse_sides == 2 else None,
    )

"""Puts a product of two plain matrices in the engine's terms: its wide side, its kernel, its forms."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from tilemul._contract.dtypes import DTYPES, Array, is_float
from tilemul._contract.errors import InvalidRequestError
from tilemul_workers._engine.dispatch import Needs, choose, why_none
from tilemul_workers._engine.forms import Form
from tilemul_workers._engine.kernel_table import Kernel
from tilemul_workers._engine.schemes import GROUP_DEPTH
from tilemul_workers._planning.cache_policy import decide
from tilemul_workers._planning.facts import Facts, identify
from tilemul_workers._planning.packed_side import Source
from tilemul_workers._product.epilogue import Epilogue
from tilemul_workers._product.product import Product, Side, turned

_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_WIDE_FORMS: dict[str, Form] = {"dense": "panels", "scan": "scan", "sparse": "columns"}
_MIN_SCAN_DEPTH = 32
_MIN_SCAN_COLUMNS_PER_K = 512


@dataclass(frozen=True)
class Room:
    """What the cache has room for."""

    scan: bool = True
    narrow: bool = True
    wide: bool = True


@dataclass(frozen=True, eq=False)
class Work:
    product: Product
    narrow: Source
    wide: Source
    transposed: bool  # `a` is the wide side
    needs: Needs
    kernel: Kernel
    epilogue: Epilogue

    @property
    def splits_depth(self) -> bool:
        """A sparse sum is one chain, and a part of a huge sum may overflow int64 where the whole does not."""
        return self.kernel.scheme.kind == "dense" and self.needs.sum_bits < 64


@dataclass(frozen=True)
class _Span:
    """Bounds on an integer side's values."""

    low: int
    high: int
    magnitude: int  # with the zero point removed

    @property
    def fits_byte(self) -> bool:
        return self.low >= -128 and self.high <= (127 if self.low < 0 else 255)


def _a_is_wide(product: Product) -> bool:
    a, b = product.a, product.b
    if a.is_sparse or b.is_sparse:
        return b.is_sparse
    if not (a.is_reused and b.is_reused):
        return a.is_reused
    if product.sums != "integer" and 1 in (a.matrix.dtype.itemsize, b.matrix.dtype.itemsize):
        return a.matrix.dtype.itemsize == 1  # only the wide side stays 8-bit in the cache
    return a.lines > 4 * b.lines and product.top_k is None


def _span(side: Side, facts: Facts) -> _Span:
    low, high = facts.value_range(side)
    zero = side.zero_point
    least, most = (0, 0) if zero is None or not zero.size else (int(zero.min()), int(zero.max()))
    if max(high, high - least) >= 2**63 or low - most < -(2**63):
        less = "" if zero is None else ", less its zero point,"
        raise InvalidRequestError(f"{side.name}{less} holds a value outside int64; convert it to float64")
    return _Span(low, high, max(high - least, most - low))


def _scan_refusal(product: Product, wide: Side, room: Room) -> str | None:
    if product.top_k is None:
        return "top_k was not asked for"
    scale, bias = product.epilogue.scale, product.epilogue.bias
    reasons = {
        "the searched matrix is not float": not is_float(wide.matrix.dtype),
        "the searched matrix is not always cached, so its 8-bit copy would not pay": (
            wide is not product.b or not wide.is_reused or wide.policy not in ("auto", "always")
        ),
        "the cache has no room for an 8-bit copy": not (room.scan and room.wide),
        f"the depth is outside {_MIN_SCAN_DEPTH} to {GROUP_DEPTH}": not _MIN_SCAN_DEPTH
        <= wide.depth
        <= GROUP_DEPTH,
        "k is too large a share of the columns": wide.lines < _MIN_SCAN_COLUMNS_PER_K * product.top_k.k,
        "a scale is not positive and finite": scale is not None
        and not (np.isfinite(scale) & (scale > 0)).all(),
        "a bias is not finite": bias is not None and not np.isfinite(bias).all(),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _moved(side: Side, by: int) -> Array | None:
    """A side's zero points once its values have moved, as a column; None where all are zero."""
    if side.zero_point is None:
        return np.array([[by]]) if by else None
    zero = side.zero_point[:, None] + by
    return zero if zero.any() else None


def _shift(side: Side, product: Product) -> Array | None:
    zero = side.zero_point
    if zero is None or zero.size in (1, side.lines):
        return zero
    return np.tile(np.pad(zero, (0, side.lines // product.items - zero.size)), product.items)


def _source(
    side: Side, form: Form, dtype: str, wanted: tuple[bool, str], has_room: bool, facts: Facts
) -> Source:
    cached, reason = (
        wanted if has_room or not wanted[0] else (False, "the cache has no room for it, so it streams")
    )
    return Source(
        side, form, dtype, identify(side) if cached else None, reason, line_starts=facts.line_starts(side)
    )


def _narrow_dtype(side: Side, kernel: Kernel, sums: str) -> str:
    if kernel.scheme.kind == "scan":
        return sums
    widens_natively = kernel.scheme.kind == "dense" and is_float(side.matrix.dtype)
    return _NAMES[side.matrix.dtype] if widens_natively else kernel.scheme.narrow


def _with_zero_points(work: Work, spans: dict[Side, _Span]) -> Work:
    """8-bit kernels take zero points in their epilogue. For the others they are subtracted beforehand."""
    narrow, wide, scheme = work.narrow, work.wide, work.kernel.scheme
    row_zero = column_zero = None
    if scheme.name == "u8_s8":
        signed = spans[narrow.side].low < 0
        narrow, row_zero = (
            dataclasses.replace(narrow, flips_sign_bit=signed),
            _moved(narrow.side, 128 * signed),
        )
    else:
        narrow = dataclasses.replace(narrow, shift=_shift(narrow.side, work.product))
    if scheme.wide == "int8" and scheme.kind == "dense":
        unsigned = spans[wide.side].high > 127
        wide, column_zero = (
            dataclasses.replace(wide, flips_sign_bit=unsigned),
            _moved(wide.side, -128 * unsigned),
        )
    else:
        wide = dataclasses.replace(wide, shift=_shift(wide.side, work.product))
    epilogue = dataclasses.replace(
        work.epilogue, row_zero=row_zero, column_zero=None if column_zero is None else column_zero.T
    )
    return dataclasses.replace(work, narrow=narrow, wide=wide, epilogue=epilogue)


def lower(product: Product, features: frozenset[str], facts: Facts, room: Room) -> Work:
    transposed = _a_is_wide(product)
    narrow, wide = (product.b, product.a) if transposed else (product.a, product.b)
    epilogue = turned(product.epilogue) if transposed else product.epilogue
    spans = {
        side: _span(side, facts)
        for side in (narrow, wide)
        if side.matrix.dtype.kind in "biu"
        and (product.sums == "integer" or side.matrix.dtype.itemsize == 1 or side.zero_point is not None)
    }
    fits_bytes, largest_sum = False, 0
    if product.sums == "integer":
        fits_bytes = all(
            span.fits_byte and (side.matrix.dtype.itemsize == 1 or side.zero_point is None)
            for side, span in spans.items()
        )
        # At least one term of each, so that every value is itself exact in the type that holds the sums.
        largest_sum = max(spans[narrow].magnitude, 1) * max(spans[wide].magnitude, 1) * max(wide.depth, 1)
        bias = 0 if epilogue.bias is None else np.abs(epilogue.bias.astype(np.float64)).max(initial=0)
        epilogue = dataclasses.replace(epilogue, fits_int32=bool(largest_sum + bias < 2**31))
    needs = Needs(
        product.sums,
        _NAMES[narrow.matrix.dtype],
        _NAMES[wide.matrix.dtype],
        narrow.is_sparse,
        fits_bytes,
        largest_sum.bit_length(),
        _scan_refusal(product, wide, room),
        product.options.mode == "fast",
        product.options.kernel,
    )
    kernel = choose(needs, features)
    if kernel is None:
        raise InvalidRequestError(f"kernel={needs.family!r} cannot serve: {why_none(needs, features)}")
    kind = kernel.scheme.kind
    work = Work(
        product,
        _source(
            narrow,
            "csr" if kind == "sparse" else "rows",
            _narrow_dtype(narrow, kernel, product.sums),
            decide(narrow, wide.lines, kernel.columns(kernel.rows)),
            room.narrow,
            facts,
        ),
        _source(
            wide,
            _WIDE_FORMS[kind],
            needs.wide if kind == "scan" else kernel.scheme.wide,
            decide(wide, narrow.lines, kernel.rows),
            room.wide,
            facts,
        ),
        transposed,
        needs,
        kernel,
        epilogue,
    )
    return _with_zero_points(work, spans) if spans else work

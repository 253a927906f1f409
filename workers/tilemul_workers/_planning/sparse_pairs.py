"""What planning knows of sparse times sparse: the work of each row, and whether pruning is exact and pays.

A row's work is the total length of its terms' posting lists. Real terms are skewed, so no average will do.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul_workers._engine.kernel_table import Kernel
from tilemul_workers._operands.side import Side
from tilemul_workers._operands.sparse import SparseSide
from tilemul_workers._ops.threshold import Threshold
from tilemul_workers._ops.top_k import TopK
from tilemul_workers._product.product import Product

_SMALLEST, _LARGEST = 2.0**-40, 2.0**40  # between these, no product or float32 bound vanishes or overflows
_MOST_PRUNED_TERMS = 64  # a signature's bits. Longer lines fill it
_MIN_PRODUCTS_A_KEPT_SCORE = 32
_PRODUCTS_TO_RANK_AN_ENTRY = 64  # packing an entry for pruning takes as long as adding so many products


class _Rates(NamedTuple):
    """Rough seconds on one core, measured on a Zen 3."""

    row: float
    term: float
    product: float
    kept: float


_RATES = {
    ("cpu", "postings"): _Rates(1e-7, 2e-8, 3e-9, 3e-9),
    ("cpu", "pruned"): _Rates(5e-7, 1e-7, 2e-9, 3e-7),
    ("numpy", "postings"): _Rates(2e-4, 2e-7, 1e-7, 1e-8),
}


@dataclass(frozen=True, eq=False)
class RowWork:
    """Running totals from 0, over the narrow side's lines, against the whole wide side."""

    seconds: Array
    held: Array  # the most scores that it keeps, as far as that can be told beforehand


def _sparse(side: Side[Any]) -> SparseSide:
    assert isinstance(side, SparseSide)
    return side


def row_products(narrow: Side[Any], wide: Side[Any]) -> Array:
    """How many products each narrow line takes."""
    matrix, counts = _sparse(narrow).matrix, _sparse(wide).term_counts()
    if narrow.transposed:
        lengths = np.diff(matrix.indptr)
        terms = np.flatnonzero(lengths)
        return np.bincount(matrix.indices, np.repeat(counts.of(terms), lengths[terms]), narrow.lines)
    return np.diff(np.append(0, counts.of(matrix.indices).cumsum())[matrix.indptr])


def row_work(product: Product, kernel: Kernel, narrow: Side[Any], wide: Side[Any]) -> RowWork:
    products, line_starts, columns = row_products(narrow, wide), _sparse(narrow).line_starts(), wide.lines
    kind, rates = product.output_kind, _RATES[kernel.target.device.name, kernel.scheme.kind]
    keeps_all = isinstance(kind, Threshold) and kind.threshold is None
    held = np.minimum(products, columns) if keeps_all else np.full(len(products), kind.kept(columns))
    seconds = rates.row + rates.term * np.diff(line_starts) + rates.product * products + rates.kept * held
    if isinstance(kind, TopK):
        seconds += kind.seconds(1, kind.kept(columns))
    return RowWork(np.append(0, seconds.cumsum()), np.append(0, held.cumsum()))


def pruning_refusal(product: Product, total: int, largest_sum: int) -> str | None:
    """Why the plain method serves, if it does. It takes `total` products. `largest_sum` bounds integers."""
    a, b, kind, epilogue = _sparse(product.a), _sparse(product.b), product.output_kind, product.epilogue
    assert isinstance(kind, TopK | Threshold)
    if isinstance(kind, Threshold) and (kind.threshold is None or kind.threshold <= 0):
        return "neither top_k nor a threshold above zero was asked for"
    dtype = epilogue.out_dtype
    reasons = {
        "the smallest scores were asked for": not kind.largest,
        "a scale, bias or clamp changes the scores": (
            bool(epilogue.channels()) or epilogue.low is not None or epilogue.high is not None
        ),
        "a sum may overflow, so every one is checked": (
            dtype.kind == "u" or (dtype.kind == "i" and largest_sum > np.iinfo(dtype).max)
        ),
        f"the lines average over {_MOST_PRUNED_TERMS} entries, too many for a tight bound": any(
            side.terms > _MOST_PRUNED_TERMS for side in (a, b)
        ),
        "the rows take too few products for skipping them to pay": (
            total <= _MIN_PRODUCTS_A_KEPT_SCORE * a.lines * kind.kept(b.lines) + 8 * a.entries
        ),
        "b is not always cached, and has too few products to pay for its bounds": (
            not (b.is_reused and b.policy in ("auto", "always"))
            and total < _PRODUCTS_TO_RANK_AN_ENTRY * b.entries
        ),
    }
    if refusal := next((reason for reason, holds in reasons.items() if holds), None):
        return refusal
    if all(low >= _SMALLEST and high <= _LARGEST for low, high in (a.size_range(), b.size_range())):
        return None
    return "a value is not finite, or its size is outside 2**-40 to 2**40"


def a_is_listed(product: Product) -> bool:
    """Whether `a` becomes the posting lists. A row's top-k or mask needs that row whole, so then `b` does."""
    is_longer = product.a.lines > 4 * product.b.lines  # enough to pay for turning each tile's result
    is_by_rows = isinstance(product.output_kind, TopK) or product.mask is not None
    return product.a.is_reused and not product.b.is_reused and is_longer and not is_by_rows

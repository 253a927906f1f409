"""What planning knows of sparse times sparse: the work of each row, and whether pruning is exact and pays.

A row's work is the total length of its terms' posting lists. Real terms are skewed, so no average will do.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array
from tilemul_workers._engine.kernel_table import Kernel
from tilemul_workers._ops.threshold import Threshold
from tilemul_workers._ops.top_k import TopK
from tilemul_workers._planning.statistics import Statistics
from tilemul_workers._product.product import Product, Side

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


def row_products(narrow: Side, wide: Side, statistics: Statistics) -> Array:
    """How many products each narrow line takes."""
    matrix, counts = narrow.matrix, statistics.term_counts(wide)
    assert isinstance(matrix, Csr)
    if narrow.transposed:
        lengths = np.diff(matrix.indptr)
        terms = np.flatnonzero(lengths)
        return np.bincount(matrix.indices, np.repeat(counts.of(terms), lengths[terms]), narrow.lines)
    return np.diff(np.append(0, counts.of(matrix.indices).cumsum())[matrix.indptr])


def row_work(product: Product, kernel: Kernel, products: Array, line_starts: Array, columns: int) -> RowWork:
    kind, rates = product.output_kind, _RATES[kernel.target.device.name, kernel.scheme.kind]
    keeps_all = isinstance(kind, Threshold) and kind.threshold is None
    held = np.minimum(products, columns) if keeps_all else np.full(len(products), kind.kept(columns))
    seconds = rates.row + rates.term * np.diff(line_starts) + rates.product * products + rates.kept * held
    if isinstance(kind, TopK):
        seconds += kind.seconds(1, kind.kept(columns))
    return RowWork(np.append(0, seconds.cumsum()), np.append(0, held.cumsum()))


def pruning_refusal(
    product: Product, products: Array, largest_sum: int, statistics: Statistics, *, has_room: bool
) -> str | None:
    """Why the plain method serves, if it does. `largest_sum` bounds the size of integer sums."""
    a, b, kind, epilogue = product.a, product.b, product.output_kind, product.epilogue
    assert isinstance(kind, TopK | Threshold)
    if isinstance(kind, Threshold) and (kind.threshold is None or kind.threshold <= 0):
        return "neither top_k nor a threshold above zero was asked for"
    entries = {side: int(statistics.line_starts(side)[-1]) for side in (a, b)}
    total, dtype = float(products.sum()), epilogue.out_dtype
    reasons = {
        "the smallest scores were asked for": not kind.largest,
        "a scale, bias or clamp changes the scores": (
            bool(epilogue.channels()) or epilogue.low is not None or epilogue.high is not None
        ),
        "a sum may overflow, so every one is checked": (
            dtype.kind == "u" or (dtype.kind == "i" and largest_sum > np.iinfo(dtype).max)
        ),
        "a is the reused side": a_is_listed(product),
        "the cache has no room for the bounds": not has_room,
        f"the lines average over {_MOST_PRUNED_TERMS} entries, too many for a tight bound": any(
            count > _MOST_PRUNED_TERMS * side.lines for side, count in entries.items()
        ),
        "the rows take too few products for skipping them to pay": (
            total <= _MIN_PRODUCTS_A_KEPT_SCORE * a.lines * kind.kept(b.lines) + 8 * entries[a]
        ),
        "b is not always cached, and has too few products to pay for its bounds": (
            not (b.is_reused and b.policy in ("auto", "always"))
            and total < _PRODUCTS_TO_RANK_AN_ENTRY * entries[b]
        ),
    }
    if refusal := next((reason for reason, holds in reasons.items() if holds), None):
        return refusal
    if all(low >= _SMALLEST and high <= _LARGEST for low, high in map(statistics.size_range, (a, b))):
        return None
    return "a value is not finite, or its size is outside 2**-40 to 2**40"


def a_is_listed(product: Product) -> bool:
    """Whether `a` becomes the posting lists. A row's heap or mask needs that row whole, so then `b` does."""
    is_longer = product.a.lines > 4 * product.b.lines  # enough to pay for turning each tile's result
    is_by_rows = isinstance(product.output_kind, TopK) or product.mask is not None
    return product.a.is_reused and not product.b.is_reused and is_longer and not is_by_rows

"""All that a plan depends on of a product's values.

The choice of a kernel reads values only through these facts. So a plan is right for any product with the same
signature, operands and facts.
"""

from typing import Any, NamedTuple

import numpy as np

from tilemul._contract.errors import InvalidRequestError
from tilemul_workers._operands.side import Side
from tilemul_workers._planning.sparse_pairs import a_is_listed, pruning_refusal, row_products
from tilemul_workers._product.product import Product


class Integers(NamedTuple):
    """What an integer side's values are like."""

    has_negatives: bool
    passes_int8: bool
    has_zero_point: bool


class Facts(NamedTuple):
    """The defaults are those of a plain product of floats."""

    a: Integers | None = None
    b: Integers | None = None
    fits_bytes: bool = False  # both sides' values do
    sum_bits: int = 0  # no integer sum, whole or partial, needs more bits than this beside its sign
    fits_int32: bool = False  # with its zero points and bias
    refusal: str | None = None  # why no score may be skipped under a bound
    varies_by_column: bool = False  # a search's scale or bias does
    a_is_listed: bool = False  # of two sparse sides, `a` becomes the posting lists
    work_bits: int = 0  # and they take about 2 to this power multiplications


_PLAIN = Facts()


def facts_of(product: Product) -> Facts:
    """Finds them, once for each product. That takes a pass over wide integers, or two sparse sides."""
    signature = product.signature
    if not (signature.has_integers or signature.selects or signature.sparse_sides == 2):
        return _PLAIN
    if product.facts is None:
        product.facts = _find(product)
    facts: Facts = product.facts
    return facts


def _find(product: Product) -> Facts:
    a, b = product.a, product.b
    facts, largest_sum = _integer_facts(product) if product.signature.has_integers else (_PLAIN, 0)
    if not (a.is_sparse and b.is_sparse):
        if not product.signature.selects or (
            product.epilogue.scale is None and product.epilogue.bias is None
        ):
            return facts
        return facts._replace(
            refusal=_scan_refusal(product), varies_by_column=product.epilogue.varies_by_column
        )
    is_listed = a_is_listed(product)
    total = int((row_products(b, a) if is_listed else row_products(a, b)).sum())
    refusal = "a is the reused side" if is_listed else pruning_refusal(product, total, largest_sum)
    return facts._replace(refusal=refusal, a_is_listed=is_listed, work_bits=total.bit_length())


def _scan_refusal(product: Product) -> str | None:
    epilogue = product.epilogue
    if epilogue.scale is not None and not (np.isfinite(epilogue.scale) & (epilogue.scale > 0)).all():
        return "a scale is not positive and finite"
    if epilogue.bias is not None and not np.isfinite(epilogue.bias).all():
        return "a bias is not finite"
    return None


def _survey(side: Side[Any], *, is_summed_exactly: bool) -> tuple[Integers | None, int, bool]:
    """What a side's values are like, their greatest size less the zero point, and whether they fit 8 bits."""
    dtype, zero = side.matrix.dtype, side.zero_point
    if dtype.kind not in "biu" or not (is_summed_exactly or dtype.itemsize == 1 or zero is not None):
        return None, 0, False
    low, high = side.value_range()
    least, most = (0, 0) if zero is None or not zero.size else (int(zero.min()), int(zero.max()))
    if max(high, high - least) >= 2**63 or low - most < -(2**63):
        less = "" if zero is None else ", less its zero point,"
        raise InvalidRequestError(f"{side.name}{less} holds a value outside int64; convert it to float64")
    fits_byte = low >= -128 and high <= (127 if low < 0 else 255) and (dtype.itemsize == 1 or zero is None)
    return Integers(low < 0, high > 127, zero is not None), max(high - least, most - low), fits_byte


def _integer_facts(product: Product) -> tuple[Facts, int]:
    """The facts, and a bound on the size of integer sums."""
    a, b, is_exact = product.a, product.b, product.signature.sums == "integer"
    of_a, a_size, a_fits = _survey(a, is_summed_exactly=is_exact)
    of_b, b_size, b_fits = _survey(b, is_summed_exactly=is_exact)
    if not is_exact:
        return Facts(of_a, of_b), 0
    terms = min(a.longest_line(), b.longest_line()) if a.is_sparse and b.is_sparse else a.depth
    # At least one term of each, so that every value is itself exact in the type that holds the sums.
    largest_sum, bias = max(a_size, 1) * max(b_size, 1) * max(terms, 1), product.epilogue.bias
    largest_bias = 0 if bias is None else np.abs(bias.astype(np.float64)).max(initial=0)
    fits_int32 = bool(largest_sum + largest_bias < 2**31)
    return Facts(of_a, of_b, a_fits and b_fits, largest_sum.bit_length(), fits_int32), largest_sum

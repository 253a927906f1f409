"""Which type a product sums in, and which it gives unless asked for another."""

import functools

import numpy as np

from tilemul._contract.dtypes import BFLOAT16, DTYPES, DType, is_float
from tilemul_workers._product.product import Sums


@functools.cache
def product_types(a: DType, b: DType) -> tuple[Sums, DType]:
    floats = [dtype for dtype in (a, b) if is_float(dtype)]
    if not floats:
        return "integer", DTYPES["int32" if a.itemsize == b.itemsize == 1 else "int64"]
    if a == b or 1 in (a.itemsize, b.itemsize):
        result = floats[0]
    else:
        # NumPy has no rule for bfloat16 beside float16 or a wider integer; float32 holds it exactly.
        result = np.promote_types(*(np.float32 if dtype == BFLOAT16 else dtype for dtype in (a, b)))
    return ("float64" if result.itemsize == 8 else "float32"), result

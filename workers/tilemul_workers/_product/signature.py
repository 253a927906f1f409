"""A product's signature: its operands' kinds and types, and the options that are not values."""

import functools
from typing import Any, Literal

import numpy as np

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import BFLOAT16, DTYPES, DType, is_float, supported_dtype
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.names import check_name
from tilemul._contract.options import Options, parse_options
from tilemul._contract.quantized import Quantized
from tilemul_workers._operands.dense import DenseSide, SegmentedSide
from tilemul_workers._operands.norms import Summing
from tilemul_workers._operands.operand import Segments
from tilemul_workers._operands.quantized import QuantizedSide
from tilemul_workers._operands.side import Side
from tilemul_workers._operands.source import Source, SourceSide
from tilemul_workers._operands.sparse import SparseSide

Sums = Literal["float32", "float64", "integer"]

SIDE_KINDS: dict[type, type[Side[Any]]] = {
    np.ndarray: DenseSide,
    Csr: SparseSide,
    Segments: SegmentedSide,
    Quantized: QuantizedSide,
    Source: SourceSide,
}


def product_types(a: DType, b: DType) -> tuple[Sums, DType]:
    """The type in which a product of these types sums, and the type that it gives by default."""
    floats = [dtype for dtype in (a, b) if is_float(dtype)]
    if not floats:
        return "integer", DTYPES["int32" if a.itemsize == b.itemsize == 1 else "int64"]
    if a == b or 1 in (a.itemsize, b.itemsize):
        result = floats[0]
    else:
        # NumPy has no rule for bfloat16 beside float16 or a wider integer; float32 holds it exactly.
        result = np.promote_types(*(np.float32 if dtype == BFLOAT16 else dtype for dtype in (a, b)))
    return ("float64" if result.itemsize == 8 else "float32"), result


class Role:
    """How the operand `a` or `b` becomes a side."""

    def __init__(self, name: Literal["a", "b"], container: type, dtype: DType, options: Options) -> None:
        self.name = name
        self.kind = next(kind for base, kind in SIDE_KINDS.items() if issubclass(container, base))
        self.dtype = supported_dtype(dtype, f"the type of {name}")
        self.is_native = container in SIDE_KINDS and dtype == self.dtype
        self.transposed = options.transpose_a if name == "a" else not options.transpose_b
        if options.as_vector == name:
            if not self.kind.is_sparse:
                raise InvalidRequestError(f"option 'as_vector' is for a sparse operand, and {name} is dense")
            self.transposed = False
        self.policy = options.cache_a if name == "a" else options.cache_b
        if self.kind is SegmentedSide and (name == "a" or self.transposed):
            raise InvalidRequestError("a matrix in segments can only stand on the right, transposed")


class Signature:
    """What is checked once for all the products that differ only in their sizes and values."""

    def __init__(self, a: Role, b: Role, options: Options, *, has_threshold: bool) -> None:
        self.a, self.b, self.options = a, b, options
        self.sparse_sides = a.kind.is_sparse + b.kind.is_sparse
        self.streams = SourceSide in (a.kind, b.kind) or options.out is not None
        """It is read or written a block at a time."""
        self.has_integers = not (is_float(a.dtype) and is_float(b.dtype))
        self.selects = has_threshold or options.top_k is not None
        self.largest = options.metric != "euclidean" if options.largest is None else options.largest
        self.sums, default_dtype = self._types()
        self.real_type = "float64" if self.sums == "integer" else self.sums
        """The float type in which the steps after a sum are computed."""
        self.cosine = Summing(self.real_type, not self.sparse_sides) if options.metric == "cosine" else None
        self.dtype = default_dtype if options.out_dtype is None else DTYPES[options.out_dtype]
        """The type of the result's values."""
        self.gives_floats = is_float(self.dtype)
        self.score_dtype = DTYPES[self.real_type] if self.selects and self.gives_floats else self.dtype
        """Scores are selected before their last rounding, which would make false ties."""
        self._check()

    def _types(self) -> tuple[Sums, DType]:
        if self.options.quantize_activations:
            return "float32", DTYPES["float32"]
        sums, dtype = product_types(self.a.dtype, self.b.dtype)
        if self.options.metric == "dot" or sums != "integer":
            return sums, dtype
        floats: Sums = "float32" if dtype == np.int32 else "float64"
        return floats if self.options.metric == "euclidean" else sums, DTYPES[floats]

    def _check(self) -> None:
        options, is_plain = self.options, not self.selects
        kinds = self.a.kind, self.b.kind
        faults = {
            "quantize_activations needs quantized weights and a dense operand; see tilemul.quantize": (
                options.quantize_activations and (QuantizedSide not in kinds or self.sparse_sides)
            ),
            "quantize_activations gives dot products and cosines, and no Euclidean distances": (
                options.quantize_activations and options.metric == "euclidean"
            ),
            f"metric={options.metric!r} gives floats, and out_dtype is {self.dtype}": (
                options.metric != "dot" and not self.gives_floats
            ),
            "metric='euclidean' needs two dense operands; for sparse ones, use cosine": (
                options.metric == "euclidean" and self.sparse_sides
            ),
            f"out_dtype is {self.dtype}, but a product with a float operand gives floats": (
                self.sums != "integer" and not self.gives_floats
            ),
            "out_dtype cannot be bool: take the counts, and compare them with zero": self.dtype.kind == "b",
            "give store_as or out, not both": options.out is not None and options.store_as is not None,
            "option 'overwrite' needs a location as out": options.overwrite and options.out is None,
            "option 'largest' needs top_k or threshold": is_plain and options.largest is False,
            "option 'sparse_result' needs top_k or threshold": (
                is_plain and options.sparse_result and self.sparse_sides < 2
            ),
            "store_as keeps one matrix, and top_k gives two; leave one out, or set sparse_result": (
                options.store_as is not None and options.top_k is not None and not options.sparse_result
            ),
        }
        if fault := next((fault for fault, holds in faults.items() if holds), None):
            raise InvalidRequestError(fault)
        if options.store_as is not None:
            check_name(options.store_as)


@functools.lru_cache(maxsize=4096, typed=True)
def signature_of(
    a_container: type, a_dtype: DType, b_container: type, b_dtype: DType, has_threshold: bool, /, **given: Any
) -> Signature:
    """Equal arguments give the same object, so a signature is known by its identity."""
    options = parse_options(given)
    a, b = Role("a", a_container, a_dtype, options), Role("b", b_container, b_dtype, options)
    return Signature(a, b, options, has_threshold=has_threshold)

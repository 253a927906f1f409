"""A product's options, with the same names in the SDK, JSON, query strings and the CLI.

This file checks each option alone. Whether they suit the operands is for the library's `validate`.
"""

import difflib
from collections.abc import Callable, Mapping, Sized
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    WithJsonSchema,
)

from tilemul._contract import exclusions
from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array, is_float, supported_dtype
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.json_arrays import NON_FINITE
from tilemul._contract.locations import Location
from tilemul._contract.long_json import LongList
from tilemul._contract.sparse import csr_from_parts, is_sparse
from tilemul._contract.torch_tensors import is_tensor

_NUMBER_TYPES = frozenset(map(np.dtype, ("float32", "float64", "int64")))


def _number(value: Any) -> int | float:
    if type(value) is float:
        return value
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, str) and value in NON_FINITE:
        return float(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        cure = "; pass its detach().item()" if is_tensor(value) else ""
        raise ValueError(f"expected a number, got {repr(value)[:40]}{cure}")
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise ValueError("a whole number must fit int64")
    return value


def _reference(text: str) -> str:
    if not text:
        raise ValueError("it is empty; give values, or a stored matrix's name")
    return str(text)


def _vector(array: Array) -> Array:
    """Flattens one row or one column into a vector."""
    if array.ndim > 2 or (array.ndim == 2 and 1 not in array.shape):
        raise ValueError(f"expected one number or a vector, got shape {array.shape}")
    return array.reshape(-1) if array.ndim else array


def _numbers(value: Any) -> Array | str:
    """Checks a number or a vector, as int64, float32 or float64; or a stored matrix's name or id."""
    if type(value) is np.ndarray and value.ndim == 1 and value.dtype in _NUMBER_TYPES:
        return value
    if isinstance(value, str) and value not in NON_FINITE:
        return _reference(value)
    if isinstance(value, list | tuple) and any(isinstance(item, list | tuple) for item in value[:1]):
        value = _vector(np.array(value, object)).tolist()
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], LongList):
        return _numbers(value[0])
    if isinstance(value, LongList):
        return _joined([np.asarray(_numbers(batch)) for batch in value.batches()])
    if isinstance(value, list | tuple):
        numbers = [_number(item) for item in value]
        if any(isinstance(number, int) and abs(number) > 2**53 for number in numbers):
            # One neighbour spelt `1.0` must not round them.
            numbers = [
                int(number) if abs(number) < 2**63 and number % 1 == 0 else number for number in numbers
            ]
        return np.array(numbers)
    if isinstance(value, Csr) or is_sparse(value):
        raise ValueError("expected a dense vector, got a sparse matrix")
    if not hasattr(value, "__array__"):
        return np.array(_number(value))
    array = _vector(np.asarray(value))
    if is_float(array.dtype):
        return array.astype(np.float64)
    if array.dtype.kind not in "iu":
        raise ValueError(f"expected numbers, got {array.dtype}")
    _number(array.max(initial=0))
    return array.astype(np.int64)


def _joined(parts: list[Array]) -> Array:
    """Joins a vector's parts. As within a part, a float spelt `1.0` does not round large whole numbers."""
    has_large = any(part.dtype.kind == "i" and max(-int(part.min()), part.max()) > 2**53 for part in parts)
    floats = (part for part in parts if part.dtype.kind == "f")
    if has_large and all(((np.abs(part) < 2**63) & (part == np.trunc(part))).all() for part in floats):
        return np.concatenate(parts, dtype=np.int64, casting="unsafe")
    return np.concatenate(parts)


def _numeric(value: Any) -> Array:
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError("its rows differ in length") from None
    if not (array.dtype.kind in "biu" or is_float(array.dtype)) or not array.ndim:
        raise ValueError(f"expected an array or a stored matrix, got {repr(value)[:40]}")
    return array


def _bools(value: Any) -> Array | str:
    if isinstance(value, str):
        return _reference(value)
    if isinstance(value, Csr) or is_sparse(value):
        raise ValueError("expected a dense vector or matrix of bools; use toarray()")
    if (array := _numeric(value)).ndim > 2:
        raise ValueError(f"expected a vector or a matrix of bools, got shape {array.shape}")
    array = array.reshape(-1) if 1 in array.shape else array
    if array.dtype.kind != "b" and not ((array == 0) | (array == 1)).all():
        raise ValueError("expected a bool for each column, and not a list of columns")
    return np.ascontiguousarray(array, bool)


def _pattern(value: Any) -> Csr | Array | str:
    """A sparse matrix, as JSON spells one too; a dense matrix or vector; or lists of column numbers."""
    if isinstance(value, str | Csr):
        return value if isinstance(value, Csr) else _reference(value)
    if is_sparse(value):
        return exclusions.from_scipy(value)
    if isinstance(value, dict):
        if missing := {"data", "indices", "indptr", "shape"} - value.keys():
            raise ValueError(f"a sparse matrix needs the member {min(missing)!r}")
        data, indices, indptr = (_numeric(value[part]) for part in ("data", "indices", "indptr"))
        return csr_from_parts(data, indices, indptr, value["shape"], "exclude")
    if isinstance(value, set | frozenset):
        return exclusions.from_lists([value])
    is_list = isinstance(value, list | tuple) or (
        isinstance(value, np.ndarray) and value.dtype == object and value.ndim
    )
    if is_list and len(value) and isinstance(value[0], Sized):
        lengths = {len(row) if isinstance(row, Sized) else -1 for row in value}
        if len(lengths) > 1 or any(isinstance(row, set | frozenset) for row in value):
            return exclusions.from_lists(value)
        value = list(value)
    dense = np.atleast_2d(_numeric(value))
    if dense.ndim > 2:
        raise ValueError(f"expected a matrix, got shape {dense.shape}")
    return exclusions.from_array(dense)


def _bounds(value: Any) -> tuple[float | None, float | None]:
    is_sequence = isinstance(value, (tuple, list)) or (isinstance(value, np.ndarray) and value.ndim == 1)
    if not is_sequence or len(value) != 2:
        raise ValueError("give a pair (low, high); either may be None or null")
    low, high = value
    return None if low is None else _number(low), None if high is None else _number(high)


def _dtype_name(value: Any) -> str:
    return supported_dtype(value, "the type").name


def _location(text: str) -> str:
    return Location.parse(text).text


def _whole(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a whole number")
    return value.item() if isinstance(value, np.generic) else value


_NUMBER_SCHEMA = {"anyOf": [{"type": "number"}, {"enum": list(NON_FINITE)}]}
_Number = Annotated[int | float, PlainValidator(_number), WithJsonSchema(_NUMBER_SCHEMA)]
_STORED_SCHEMA = {"type": "string", "description": "The name or id of a stored matrix."}
_INDICES_SCHEMA = {"type": "array", "items": {"type": "integer", "minimum": 0}}
_SPARSE_SCHEMA = {
    "type": "object",
    "description": "A sparse matrix, in compressed rows.",
    "properties": {"data": {"type": "array"}}
    | dict.fromkeys(("shape", "indices", "indptr"), _INDICES_SCHEMA),
    "required": ["shape", "data", "indices", "indptr"],
}


def _vector_schema(item: dict[str, Any]) -> dict[str, Any]:
    """A list, or one row or column of a matrix."""
    return {"type": "array", "items": {"anyOf": [item, {"type": "array", "items": item}]}}


_Numbers = Annotated[
    Array | str,
    PlainValidator(_numbers),
    WithJsonSchema({"anyOf": [_NUMBER_SCHEMA, _vector_schema(_NUMBER_SCHEMA), _STORED_SCHEMA]}),
]
_Bools = Annotated[
    Array | str,
    PlainValidator(_bools),
    WithJsonSchema({"anyOf": [_vector_schema({"enum": [False, True, 0, 1]}), _STORED_SCHEMA]}),
]
_Pattern = Annotated[
    Csr | Array | str,
    PlainValidator(_pattern),
    WithJsonSchema(
        {"anyOf": [_SPARSE_SCHEMA, _vector_schema({"type": ["number", "boolean"]}), _STORED_SCHEMA]}
    ),
]
_TypeName = Annotated[str, BeforeValidator(_dtype_name)]
_Whole = Annotated[int, BeforeValidator(_whole)]

CachePolicy = Literal["auto", "never", "if_large_speedup", "if_significant_speedup", "always"]

MASK_OPTIONS = ("allow", "exclude")
ARRAY_OPTIONS = ("bias", "a_zero_point", "b_zero_point", "scale", "multiplier", "exponent", *MASK_OPTIONS)
"""The options that may be arrays. Each may name a stored matrix, or travel as a tensor of its own name."""


VALUE_CHECKS: dict[str, Callable[[Any], Any]] = dict.fromkeys(ARRAY_OPTIONS, _numbers) | {
    "allow": _bools,
    "exclude": _pattern,
    "clamp": _bounds,
    "threshold": _number,
}
"""The options that are values of one call, and no part of a product's structure, each with its check."""


class Options(BaseModel):
    """Rows, columns and channels are those after transposition."""

    model_config = ConfigDict(extra="forbid", frozen=True, arbitrary_types_allowed=True)

    transpose_a: bool = Field(False, description="Use the transpose of `a`. No copy is made.")
    transpose_b: bool = Field(False, description="Use the transpose of `b`. No copy is made.")
    a_dtype: _TypeName | None = Field(None, description="The type of `a` when it is JSON or CSV.")
    b_dtype: _TypeName | None = Field(None, description="The type of `b` when it is JSON or CSV.")
    out_dtype: _TypeName | None = Field(None, description="The result's type: a NumPy name, or bfloat16.")
    bias: _Numbers | None = Field(None, description="Added to the product: one value a channel.")
    channel_axis: _Whole = Field(1, ge=0, le=1, description="Channels are columns (1) or rows (0).")
    clamp: Annotated[tuple[_Number | None, _Number | None], BeforeValidator(_bounds)] | None = Field(
        None, description="[low, high] in the result's units; either may be null."
    )
    a_zero_point: _Numbers | None = Field(None, description="One value, or one for each row of `a`.")
    b_zero_point: _Numbers | None = Field(None, description="One value, or one for each column of `b`.")
    scale: _Numbers | None = Field(None, description="Multiplies the product: one value, or one a channel.")
    multiplier: _Numbers | None = Field(None, description="Fixed-point scale, from 0 to 2**31 - 1.")
    exponent: _Numbers | None = Field(None, description="The power of two beside `multiplier`, -31 to 30.")
    out_zero_point: _Whole | None = Field(None, description="Added to a rescaled integer result.")
    quantize_activations: bool = Field(
        False,
        description="Beside quantized weights, round the other operand to 8 bits, which is faster.",
    )
    top_k: _Whole | None = Field(None, ge=1, description="Keep only the k best values of each row.")
    largest: bool | None = Field(
        None, description="Whether the best values are the largest. They are, except for `euclidean`."
    )
    metric: Literal["dot", "cosine", "euclidean"] = Field(
        "dot", description="The score of a row of `a` and a column of `b`."
    )
    threshold: _Number | None = Field(None, description="Keep only scores at least this good.")
    allow: _Bools | None = Field(
        None, description="A bool for each column, or a row of them for each row: only these may be returned."
    )
    exclude: _Pattern | None = Field(
        None,
        description="Never returned: the stored entries of a sparse matrix of the product's shape, "
        "a dense one's non-zero entries, or for each row a list of column numbers.",
    )
    pairs: Literal["all", "off_diagonal", "upper"] = Field(
        "all", description="For a matrix against itself: which pairs may be returned."
    )
    sparse_result: bool = Field(False, description="Give a top-k result as a sparse matrix.")
    as_vector: Literal["a", "b"] | None = Field(
        None, description="This sparse operand, of one row, stands for a vector. The SDK sets it."
    )
    cache_a: CachePolicy = Field("auto", description="When to keep `a` packed for later products.")
    cache_b: CachePolicy = Field("auto", description="When to keep `b` packed for later products.")
    store_as: str | None = Field(None, description="Keep the result on the server under this name.")
    out: Annotated[str, AfterValidator(_location)] | None = Field(
        None, description="Write the result as a Zarr array at this s3:// or file:// location."
    )
    overwrite: bool = Field(False, description="Replace the array that is at `out` already.")
    mode: Literal["reproducible", "fast"] = Field(
        "reproducible", description="`fast` allows kernels whose float bits differ."
    )
    placement: Literal["auto", "workers"] = Field(
        "auto", description="`workers` sends even a small product to the workers."
    )
    kernel: Literal["avx512", "avx2", "neon", "portable", "numpy", "cuda"] | None = Field(
        None, description="Force a kernel family."
    )
    traversal: Literal["auto", "linear", "z", "u", "hilbert"] = Field(
        "auto", description="The order in which tiles and blocks are visited."
    )


def stored_references(options: Options) -> dict[str, str]:
    """The options that name a stored matrix. Give its values to `with_values` before a product is checked."""
    given = options.model_fields_set.intersection(ARRAY_OPTIONS) if options.model_fields_set else ()
    return {name: value for name in sorted(given) if isinstance(value := getattr(options, name), str)}


def with_values(options: Options, values: Mapping[str, Any]) -> Options:
    checked = parse_options(values)
    return options.model_copy(update={name: getattr(checked, name) for name in values})


def parse_options(given: Mapping[str, Any]) -> Options:
    """Options from keywords, where None means the default. The error names the first bad one."""
    for name in given:
        if name not in Options.model_fields:
            close = difflib.get_close_matches(name[:60], Options.model_fields, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"use {', '.join(Options.model_fields)}"
            raise InvalidRequestError(f"unknown option {name[:60]!r}; {hint}")
    try:
        return Options.model_validate({name: value for name, value in given.items() if value is not None})
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        reason = first["msg"].removeprefix("Value error, ")
        raise InvalidRequestError(f"option {first['loc'][0]!r}: {reason}") from None

"""`pack` and `unpack` for users. Their options, their size limit, and errors of our own kind."""

import math
from typing import Annotated, Any

import numpy as np
import pydantic
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt

from tilemul._contract.dtypes import Array
from tilemul._contract.errors import InvalidRequestError, TooLargeError
from tilemul._contract.json_arrays import NON_FINITE
from tilemul._contract.kinds import AnyMatrix, kind_name
from tilemul._contract.raw import Allocate, checked_shape
from tilemul_workers._engine import layouts


def _pad(value: Any) -> Any:
    return float(value) if value in NON_FINITE else value


class Tiling(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    dtype: str | None = Field(
        None, description="Convert `x` to this type. JSON and CSV are otherwise float64."
    )
    transpose_inner: bool = Field(False, description="Each tile is column-major.")
    transpose_outer: bool = Field(False, description="The grid of tiles is column-major.")


class Pack(Tiling):
    tile: tuple[StrictInt, StrictInt] = Field(description="A tile's rows and columns.")
    pad: Annotated[int | float, BeforeValidator(_pad)] = Field(0, description="Fills the bottom and right.")


class Unpack(Tiling):
    shape: tuple[StrictInt, StrictInt] = Field(description="The matrix's rows and columns.")


def parse_tiling(model: type[Pack | Unpack], given: dict[str, Any]) -> Pack | Unpack:
    try:
        return model.model_validate(given)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        known = ", ".join(model.model_fields)
        reason = f"it is unknown; use {known}" if first["type"] == "extra_forbidden" else first["msg"]
        raise InvalidRequestError(f"option {str(first['loc'][:1])[1:-2][:60]}: {reason}") from None


def move(x: AnyMatrix, how: Pack | Unpack, max_result_bytes: int, allocate: Allocate) -> Array:
    """Packs or unpacks. Blocks."""
    dimensions = 2 if isinstance(how, Pack) else 4
    if not isinstance(x, np.ndarray) or x.ndim != dimensions:
        found = f"of shape {x.shape}" if isinstance(x, np.ndarray) else kind_name(x)
        raise InvalidRequestError(f"x must be a dense {dimensions}-D array, and it is {found}")
    flags: dict[str, Any] = {"transpose_inner": how.transpose_inner, "transpose_outer": how.transpose_outer}
    try:
        shape = layouts.packed_shape(x.shape, how.tile, **flags) if isinstance(how, Pack) else how.shape
        nbytes = math.prod(shape) * x.itemsize
        if nbytes > max_result_bytes:
            raise TooLargeError(f"the result would take {nbytes:,} bytes; the limit is {max_result_bytes:,}")
        shape = checked_shape(shape, "the result")
        if isinstance(how, Pack):
            return layouts.pack(x, how.tile, pad=how.pad, out=allocate(shape, x.dtype), **flags)
        # No matrix is larger than its tiles. Without `out`, unpack says so before it takes any memory.
        out = allocate(shape, x.dtype) if nbytes <= x.nbytes else None
        return layouts.unpack(x, shape, out=out, **flags)
    except ValueError as error:
        raise InvalidRequestError(str(error)) from None

"""What `prepare` gives: a product whose right operand and options are fixed."""

import copy
import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.file_options import split_file_options
from tilemul._contract.files import FileBytes
from tilemul._contract.options import ARRAY_OPTIONS, MASK_OPTIONS, parse_options, stored_references
from tilemul._contract.records import MatrixRecord
from tilemul._sdk import arguments
from tilemul._sdk.alignment import Labels, check_order, labels_of
from tilemul._sdk.backend import Backend
from tilemul._sdk.matrix import AsyncMatrix, Matrix
from tilemul._sdk.operands import OperandLike, Out, Stored


async def pinned(backend: Backend, b: OperandLike, given: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The operand and options as they are now, and checked. Arrays are copied, and names become handles."""
    _, content, plain, _ = arguments.to_multiply(np.empty(0), b, given)
    if isinstance(content, FileBytes):
        raise InvalidRequestError("prepare() takes a stored matrix or an array; put() the file first")
    parsed = parse_options(split_file_options(plain)[1])
    options = {**given, **{name: copy.deepcopy(getattr(parsed, name)) for name in (*ARRAY_OPTIONS, "clamp")}}
    for name, reference in stored_references(parsed).items():
        options[name] = Matrix(backend, await backend.find_matrix(reference))
    if isinstance(b, str):
        b = Matrix(backend, await backend.find_matrix(b))
    elif not isinstance(b, Stored):
        b = copy.deepcopy(b if "as_vector" in plain else content)
    await _check(backend, b, options)
    return b, {name: value for name, value in options.items() if value is not None}


def _rows_wanted(b_shape: tuple[int, ...], options: Mapping[str, Any]) -> int:
    """How many rows the left operand must have, if an option fixes that, and otherwise 1."""
    if len(b_shape) == 1:  # a selection then runs along the left operand's rows
        masks = [options[name].shape[-1] for name in MASK_OPTIONS if options[name] is not None]
    elif options.get("pairs") not in (None, "all"):
        masks = [b_shape[-2 if options.get("transpose_b") else -1]]
    else:
        masks = [] if options["exclude"] is None else [options["exclude"].shape[0]]
        has_one_column = b_shape[-2 if options.get("transpose_b") else -1] == 1  # so `allow` is a vector
        masks += np.shape(options["allow"])[: None if has_one_column else -1]
    by_row = ("bias", "scale", "multiplier", "exponent") if options.get("channel_axis") == 0 else ()
    return max([*masks, *(math.prod(np.shape(options[name])) for name in ("a_zero_point", *by_row))])


async def _check(backend: Backend, b: Any, options: Mapping[str, Any]) -> None:
    """Raises unless the options suit a left operand of some type. Its own errors come with each call."""
    if not b.shape:
        raise InvalidRequestError("b is a single number; an operand needs at least one dimension")
    depth = b.shape[-1 if len(b.shape) == 1 or options.get("transpose_b") else -2]
    rows = _rows_wanted(b.shape, options)
    shape = (depth, rows) if options.get("transpose_a") else (rows, depth)
    dtypes = [options["a_dtype"]] if options.get("a_dtype") else [b.dtype, "float32", "uint8", "int8"]
    probes: list[Array | Csr] = [np.broadcast_to(np.zeros((), dtype), shape) for dtype in dtypes]
    probes.append(Csr(np.empty(0, b.dtype), np.empty(0, np.int32), np.zeros(shape[0] + 1, np.int64), shape))
    errors = []
    for probe in probes:
        try:
            await backend.explain(probe, b, options)
        except InvalidRequestError as error:
            errors.append(error)
        else:
            return
    raise errors[0]


class PreparedProduct:
    """A product from `Client.prepare`. Call it with the left operand, from any thread.

    layer = tm.prepare(w.T, bias=b, clamp=(0, None))
    y = layer(x)
    """

    def __init__(self, backend: Backend, b: OperandLike, options: Mapping[str, Any], labels: Labels) -> None:
        self._backend, self._b, self._options, self._labels = backend, b, options, labels
        self._multiply = backend.bind(b, options)

    def _check_labels(self, x: OperandLike) -> None:
        check_order(labels_of({"a": x}) | self._labels, self._options)

    def __call__(self, x: OperandLike, *, out: Out | None = None) -> Any:
        """What `matmul(x, b, out=out, **options)` gives."""
        if self._labels:
            self._check_labels(x)
        result = self._multiply(x, out)
        return Matrix(self._backend, result) if type(result) is MatrixRecord else result

    def __reduce__(self) -> tuple[Any, ...]:
        return _loaded, (type(self), self._backend.pickled_home(), self._b, self._options, self._labels)

    def __copy__(self, _: object = None) -> Self:
        return self

    __deepcopy__ = __copy__

    def __repr__(self) -> str:
        return f"<{type(self).__name__} against {self._b.shape} {self._b.dtype} with {sorted(self._options)}>"


def _loaded(
    kind: type[PreparedProduct], home: Backend, b: Any, options: Mapping[str, Any], labels: Labels
) -> Any:
    """A prepared product from a pickle. It runs wherever its matrices have arrived."""
    backends = (each._backend for each in (b, *options.values()) if isinstance(each, Matrix))
    return kind(next(backends, home), b, options, labels)


class AsyncPreparedProduct(PreparedProduct):
    """`PreparedProduct` for an `AsyncClient`.

    y = await layer(x)
    """

    async def __call__(self, x: OperandLike, *, out: Out | None = None) -> Any:
        self._check_labels(x)
        server = self._backend.server("AsyncClient")
        return AsyncMatrix._if_stored(server, await server.matmul(x, self._b, self._options, out, False))

"""The backend of an embedded client. This part opens the library, and multiplies."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeVar

import numpy as np
from numpy import ndarray  # `np.ndarray` is slow to look up, for a small product

from tilemul._contract.dtypes import Array
from tilemul._contract.errors import Error, InvalidRequestError, NotFoundError, refuse_if_out_of_memory
from tilemul._contract.file_options import BY_CONTENT, expect_no_file_options
from tilemul._contract.files import FileBytes, report_notes
from tilemul._contract.float_mode import in_default_mode
from tilemul._contract.kinds import in_type
from tilemul._contract.locations import is_location
from tilemul._contract.records import MatrixRecord
from tilemul._contract.reports import CacheInfo
from tilemul._contract.sliced import Sliced, is_fillable
from tilemul._contract.wire.messages import WireOperand
from tilemul._display.plan import Plan
from tilemul._display.progress import progress_bars
from tilemul._sdk import arguments
from tilemul._sdk.embedded_pickles import Home, Identity, Parcel
from tilemul._sdk.foreign import as_one_row
from tilemul._sdk.in_process_collections import InProcessCollections
from tilemul._sdk.in_process_library import CLOSED, new_storage, reentrant, refuse_closed
from tilemul._sdk.in_process_matrices import InProcessMatrices
from tilemul._sdk.operands import OperandLike, Out, Stored, as_result, resolve
from tilemul._sdk.result_arrays import ARRAYS, can_write_directly, checked_targets, copy_into
from tilemul._sdk.result_file import result_file
from tilemul_workers import EmbeddedLibrary, Product, checked_after

if TYPE_CHECKING:
    from tilemul._sdk.backup_folder import BackupFolder

_T = TypeVar("_T")


class _NeedsServerError(InvalidRequestError, AttributeError):
    """Says what only a server can do. As an `AttributeError`, it makes `hasattr(tm, "url")` False."""


def _streams(operand: OperandLike) -> bool:
    return not isinstance(operand, Stored) and (is_location(operand) or arguments.is_source(operand))


@reentrant
class InProcess(InProcessMatrices, InProcessCollections):
    """Owns a library, and closes it when the last client or handle goes. See `Backend`."""

    def __init__(
        self,
        threads: int | None,
        cache_bytes: int | None,
        gpus: int,
        gpu_bytes: int | None,
        data_dir: Path | None,
        memory_bytes: int | None = None,
    ) -> None:
        library = EmbeddedLibrary(threads, cache_bytes, gpus, gpu_bytes, data_dir, memory_bytes)
        super().__init__(library)
        self._finalizer = weakref.finalize(self, library.close_soon)
        self._finalizer.atexit = False
        self.temporary_names: set[str] = set()  # of matrices that must not outlast it in a data folder
        self.identity, self.has_folder = Identity(self), data_dir is not None

    def __reduce__(self) -> NoReturn:
        self.identity.refuse()

    def __deepcopy__(self, _: object) -> Self:
        return self

    def pickled_home(self) -> Home:
        return Home(self.identity.token)

    def pickled_matrix(self, record: MatrixRecord) -> Parcel:
        return Parcel(self, record)

    def server(self, wanted: str) -> NoReturn:
        raise _NeedsServerError(f"{wanted} needs a server; start one with tilemul.local()")

    async def compute(self, work: Callable[[], _T]) -> _T:
        return work()

    async def close(self) -> None:
        for name in list(self.temporary_names):
            with contextlib.suppress(Error):
                await self.delete_matrix(name)
        library, self.open_library = self.open_library, None
        if library is not None:
            library.close_soon() if self._thread.is_calling else library.close()
            self._finalizer.detach()

    @in_default_mode
    def multiply(
        self,
        a: OperandLike,
        b: OperandLike,
        options: Mapping[str, Any],
        out: Out | None = None,
        progress: bool = False,
    ) -> Any:
        """The result, which with `store_as` is a `MatrixRecord`."""
        if (thread := self._thread).is_calling:
            return self._nested().multiply(a, b, options, out, progress)
        library = self.open_library or refuse_closed()
        try:
            thread.is_calling = True
            if out is None:
                return self._run(library, self._check(a, b, options), None, progress)
            options, out = arguments.with_location(options, out)
            has_room = not isinstance(out, str | os.PathLike) or not os.fspath(out).lower().endswith(".json")
            return self._run(library, self._check(a, b, options, has_room), out, progress)
        except (MemoryError, OSError) as error:
            refuse_if_out_of_memory(error)
            raise
        finally:
            thread.is_calling = False

    def bind(self, b: OperandLike, options: Mapping[str, Any]) -> Callable[[OperandLike, Out | None], Any]:
        """`multiply` for a right operand and options that never change, so that they are checked once."""
        _, right, given, file_options = arguments.to_multiply(np.empty(0), b, options)
        checked: dict[Any, Any] = {}
        private, thread, a_dtype = None, self._thread, given.get("a_dtype")
        if not isinstance(right, str):
            private = self.library.private_operand(self.library.operand(right, file_options).data)

        @in_default_mode
        def multiply(x: OperandLike, out: Out | None) -> Any:
            is_plain = type(x) is ndarray or not (isinstance(x, Stored | str) or arguments.is_source(x))
            if thread.is_calling or not is_plain or type(out) is str:  # these change the options, or stream
                return self.multiply(x, b, options, out)
            library, own, known = self.open_library or refuse_closed(), given, checked
            try:
                thread.is_calling = True
                if type(x) is not ndarray and arguments.stays_sparse(x, given):
                    x, own, known = as_one_row(x, "a"), given | {"as_vector": "a"}, {}
                a = library.operand(resolve(x, "a", a_dtype)[0], file_options)
                product = library.check(a, private or library.operand(right, file_options), own, known)
                return self._run(library, product, out, False)
            except (MemoryError, OSError) as error:
                refuse_if_out_of_memory(error)
                raise
            finally:
                thread.is_calling = False

        return multiply

    def _check(
        self, a: OperandLike, b: OperandLike, given: Mapping[str, Any], has_room: bool = False
    ) -> Product:
        library = self.open_library or refuse_closed()
        if (type(a) is not ndarray and _streams(a)) or (type(b) is not ndarray and _streams(b)):
            return self._check_sources(a, b, given, has_room)
        first, second, options, file_options = arguments.to_multiply(a, b, given)
        try:
            left = library.operand(first, file_options)
            right = left if second is first else library.operand(second, file_options)
        except NotFoundError as error:
            raise arguments.path_explained(error, a, b) from None
        if file_options is not BY_CONTENT and not (
            isinstance(first, FileBytes) or isinstance(second, FileBytes)
        ):
            expect_no_file_options(file_options)
        if left.notes or right.notes:
            report_notes([*(f"a: {note}" for note in left.notes), *(f"b: {note}" for note in right.notes)])
        return library.check(left, right, options, None, has_room)

    def _check_sources(
        self, a: OperandLike, b: OperandLike, given: Mapping[str, Any], has_room: bool
    ) -> Product:
        library, storage = self.library, new_storage()
        marked = {id(x): Sliced(x) if arguments.is_source(x) else x for x in (a, b)}
        first, second, options, file_options = arguments.to_multiply(marked[id(a)], marked[id(b)], given)

        def opened(x: Any, name: str) -> Any:
            if isinstance(x, Sliced) or is_location(x):
                return storage.operand(x, name, file_options)
            return library.operand(x, file_options)

        left = opened(first, "a")
        is_same = second is first or (is_location(first) and is_location(second) and first == second)
        right = left if is_same else opened(second, "b")
        report_notes([*(f"a: {note}" for note in left.notes), *(f"b: {note}" for note in right.notes)])
        return library.check(*storage.paired(left, right), options, None, has_room)

    def _run(self, library: EmbeddedLibrary, product: Product, out: Out | None, progress: bool) -> Any:
        name = product.options.store_as
        try:
            if out is not None:
                arguments.expect_one_destination(name, out)
                return self._write(product, out, progress)
            if product.options.out is not None:
                return self._write(product, product.options.out, progress)
            arrays = (
                self._multiply_with_bar(product, None) if progress else library.scheduler.multiply(product)
            )
        except Error:
            if self.open_library is None:
                raise Error(CLOSED) from None
            raise
        if name is None:
            return as_result(arrays)
        return library.store(functools.partial(library.matrices.put, arrays["result"], name))

    def _write(self, product: Product, out: Out, progress: bool) -> Any:
        multiply = self._multiply_with_bar if progress else self.library.scheduler.multiply
        if is_location(out) or is_fillable(out):
            multiply(product, None, sink=new_storage().sink(out, product))
            return out
        if not isinstance(out, ARRAYS):
            with result_file(out, product.outputs) as file:
                file.write(multiply(product, file.mapped))
                return file.path
        targets, a, b = checked_targets(out, product.outputs), product.a, product.b
        inputs = a.matrix, b.matrix, a.zero_point, b.zero_point, *product.epilogue.channels().values()
        if not can_write_directly(targets.values(), inputs):
            return copy_into(out, as_result(multiply(product, None)))
        multiply(product, {name: np.asarray(target) for name, target in targets.items()})
        return out

    def _multiply_with_bar(self, product: Product, out: dict[str, Array] | None, sink: Any = None) -> Any:
        with progress_bars(True) as meter:
            report = functools.partial(meter or (lambda *_: None), "multiply")
            arrays = self.library.scheduler.multiply(product, out, lambda done: report(done, 1), sink=sink)
            report(1, 1)
        return arrays

    async def explain(self, a: OperandLike, b: OperandLike, options: Mapping[str, Any]) -> Plan:
        plan = self.library.scheduler.explain(self._check(a, b, options))
        return Plan.model_validate(dict(plan) | {"placement": "embedded"})

    async def pack(self, x: OperandLike, tile: Sequence[int], inner: bool, outer: bool, pad: float) -> Array:
        return self._move("pack", *arguments.to_pack(x, tile, inner, outer, pad))

    async def unpack(self, x4: OperandLike, shape: Sequence[int], inner: bool, outer: bool) -> Array:
        return self._move("unpack", *arguments.to_unpack(x4, shape, inner, outer))

    def _move(self, direction: str, content: WireOperand, parameters: dict[str, Any]) -> Array:
        from tilemul_workers import Pack, Unpack, move, parse_tiling

        operand = self.library.operand(content, BY_CONTENT)
        report_notes(operand.notes)
        how = parse_tiling(Pack if direction == "pack" else Unpack, parameters)
        with checked_after(operand.mappings):
            return move(in_type(operand.data, None), how, self.library.max_result_bytes, np.empty)

    async def cache_info(self) -> CacheInfo:
        self.library.tidy()
        return self.library.scheduler.cache_info()

    async def clear_cache(self) -> None:
        self.library.clear_cache()

    async def backup(self, target: "BackupFolder") -> None:
        with contextlib.closing(self.library.backup()) as pieces:
            for piece in pieces:
                target.write(piece)


ForkingPickler.register(InProcess, lambda backend: backend.identity.for_workers())

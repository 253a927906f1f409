"""The library put together: a catalogue and a scheduler on the local backend. See `tilemul.embedded`."""

import dataclasses
import logging
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import wait
from typing import TYPE_CHECKING, Any

import numpy as np

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import DTYPES, Array
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.file_options import FileOptions
from tilemul._contract.options import ARRAY_OPTIONS, Options, stored_references, with_values
from tilemul._contract.wire.messages import FileBytes, WireOperand
from tilemul_workers._cache.directory import ShardCache
from tilemul_workers._catalogue import Catalogue, Entry
from tilemul_workers._engine.native import LOAD_FAILURE
from tilemul_workers._machine.cores import usable_cores, usable_memory_bytes
from tilemul_workers._machine.heap import hint_at_reuse
from tilemul_workers._operands.operand import Operand
from tilemul_workers._ops.outputs import Arrays, Result
from tilemul_workers._product.product import Product
from tilemul_workers._product.validate import validate
from tilemul_workers._running.backend import Shard
from tilemul_workers._running.keys import merge_key, replay_key
from tilemul_workers._running.local_backend import LocalBackend
from tilemul_workers._running.run import POLL_SECONDS
from tilemul_workers._running.scheduler import Scheduler

if TYPE_CHECKING:
    from tilemul_workers._cuda.engine import GpuEngine

_log = logging.getLogger("tilemul")

MAX_RESULT_BYTES = 64 << 30
_FLIGHT_BYTES = 1 << 30
_CACHE_SHARE_OF_MEMORY = 0.4
_MOST_SIGNATURES = 256

_open: "weakref.WeakSet[Library]" = weakref.WeakSet()


def _plain_bools(values: Array) -> Array:
    """NumPy takes any non-zero byte for True, but a kernel would multiply by the byte."""
    plain: Array = values.view(np.uint8) != 0 if values.dtype.kind == "b" else values
    return plain


def _is_plain(operand: Operand) -> bool:
    return operand.stored_id is not None or (type(operand.data) is np.ndarray and operand.typed)


def _form(operand: Operand) -> Hashable:
    return operand.stored_id or (operand.data.shape, operand.data.dtype)


def _own_copy(values: Array) -> Array:
    copy = np.array(_plain_bools(values), DTYPES[values.dtype.name], order="C")
    copy.flags.writeable = False
    return copy


class Library:
    """Everything that a server does for a product, in the caller's process."""

    def __init__(
        self, threads: int | None, cache_bytes: int | None, gpus: int = 0, gpu_cache_bytes: int | None = None
    ) -> None:
        if LOAD_FAILURE:
            _log.warning("%s", LOAD_FAILURE)
        hint_at_reuse()
        self._threads = threads or usable_cores()
        default_bytes = int(usable_memory_bytes() * _CACHE_SHARE_OF_MEMORY)
        self._cache_bytes = default_bytes if cache_bytes is None else cache_bytes
        self.catalogue = Catalogue()
        self._replay_keys: dict[Hashable, tuple[Hashable | None, Options]] = {}
        opened: Sequence[GpuEngine] = ()
        if gpus:
            from tilemul_workers._cuda.start import open_gpus

            opened = open_gpus(gpus, gpu_cache_bytes)
        self._start(None, opened)
        _open.add(self)

    def _start(self, cache: ShardCache[Shard] | None, gpus: Sequence["GpuEngine"] = ()) -> None:
        self._backend = LocalBackend(self._threads, self._cache_bytes, _FLIGHT_BYTES, gpus)
        self.scheduler = Scheduler(self._backend, self._threads, cache)

    def restart_in_child(self) -> None:
        """A forked child has none of the threads, and inherits their locks. It keeps what was packed.

        CUDA does not work in such a child, so the CPU serves there.
        """
        self.catalogue.lock = threading.Lock()
        parent = self.scheduler
        self._start(parent.cache.after_fork())
        self.scheduler.searches.inherit(parent.searches)

    def close(self) -> None:
        _open.discard(self)
        self.scheduler.close()
        self._backend.close()
        self.scheduler.clear_cache()
        self.catalogue.clear()

    def tidy(self) -> None:
        """Drops the shards of matrices that are gone."""
        for id in self.catalogue.take_gone():
            self.scheduler.forget(id)

    def operand(self, given: WireOperand, file_options: FileOptions) -> Operand:
        """Looks up a name or id, or reads a file."""
        if isinstance(given, str):
            return self.catalogue.operand(given)
        if isinstance(given, FileBytes):
            from tilemul_workers._files import read_matrix  # few products need the readers

            return read_matrix(given.data.data, file_options)
        if isinstance(given, Csr):
            return Operand(dataclasses.replace(given, data=_plain_bools(given.data)))
        return Operand(_plain_bools(given))

    def put(self, data: Array | Csr, name: str | None) -> Entry:
        """Stores a copy."""
        if isinstance(data, Csr):
            return self.catalogue.put(
                Csr(_own_copy(data.data), data.indices.copy(), data.indptr.copy(), data.shape), name
            )
        return self.catalogue.put(_own_copy(data), name)

    def check(self, a: Operand, b: Operand, options: Options) -> Product:
        if options.placement == "workers":
            raise InvalidRequestError('placement="workers" needs a server; start one with tilemul.local()')
        if not (a.typed and b.typed) or options.a_dtype or options.b_dtype:
            from tilemul_workers._files import typed_operands

            typed = typed_operands(a, b, options.a_dtype, options.b_dtype)
            a, b = Operand(typed[0], a.stored_id), Operand(typed[1], b.stored_id)
        if references := stored_references(options):
            options = with_values(
                options, {name: self.catalogue.operand(ref).data for name, ref in references.items()}
            )
        return validate(a, b, options, MAX_RESULT_BYTES)

    def multiply(self, a: Operand, b: Operand, options: Options) -> Result:
        """A request that comes again with only new inline values is replayed without a second check."""
        if not (_is_plain(a) and _is_plain(b) and options.model_fields_set.isdisjoint(ARRAY_OPTIONS)):
            return self.scheduler.multiply(self.check(a, b, options))
        signature = id(options), _form(a), _form(b)
        if known := self._replay_keys.get(signature):
            if arrays := self.scheduler.replay(known[0], {"a": a.data, "b": b.data}):
                return arrays
            return self.scheduler.multiply(self.check(a, b, options))
        product = self.check(a, b, options)
        if len(self._replay_keys) >= _MOST_SIGNATURES:
            self._replay_keys.clear()
        key = None if product.mask else replay_key(product, merge_key(product))
        self._replay_keys[signature] = key, options  # which keeps its id
        return self.scheduler.multiply(product)

    def multiply_reporting(
        self, product: Product, out: Arrays | None, report: Callable[[float], Any]
    ) -> Result:
        """As `Scheduler.multiply`, and tells how far it has come, from 0 to 1."""
        run = self.scheduler.submit(product, out)
        with run.cancelled_on_error():
            while not wait([run.future], POLL_SECONDS).done:
                report(run.progress)
            report(run.progress)
        return run.future.result()


def _restart_all_in_child() -> None:
    for library in _open:
        library.restart_in_child()


os.register_at_fork(after_in_child=_restart_all_in_child)

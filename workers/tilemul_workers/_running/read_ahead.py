"""Reads the blocks of a streamed product's steps in the background, as far ahead as there is room."""

import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import NamedTuple

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul_workers._machine.threads import Crew, Task
from tilemul_workers._operands.source import Source, SourceSide
from tilemul_workers._planning.stream_plan import Room
from tilemul_workers._product.product import Product
from tilemul_workers._running.run import POLL_SECONDS


class _Loading(NamedTuple):
    product: Product
    blocks: dict[Source, Array]
    reads: list[Future[None]]


def _sources(product: Product | None) -> list[Source]:
    sides = (product.a, product.b) if product else ()
    return [*dict.fromkeys(side.matrix for side in sides if isinstance(side, SourceSide))]


class ReadAhead:
    """A step takes over the blocks that it shares with the one before. `check` may raise to end a wait."""

    def __init__(self, products: Iterator[Product], room: Room, check: Callable[[], None]) -> None:
        self._products, self._room, self._check = products, room, check
        self._unbegun = next(products, None)
        self._present: dict[Source, Array] = {}
        self._begun: deque[_Loading] = deque()
        self._spare: list[Array] = []  # fresh pages are slow
        self._readers, self._sequential = Crew("tilemul-reader", room.readers), Crew("tilemul-reader", 1)
        self._is_closed = False

    def take(self) -> Product:
        """The next step's product, with its blocks in memory. Those of the one before may be overwritten."""
        wanted = _sources(self._begun[0].product if self._begun else self._unbegun)
        self._spare = [self._present.pop(source) for source in list(self._present) if source not in wanted]
        if not self._begun:
            self._begin()
        product, self._present, reads = self._begun.popleft()
        while self._unbegun and len(self._begun) < self._room.steps_ahead and self._has_room():
            self._begin()
        self._spare = []
        for read in reads:
            while not wait([read], POLL_SECONDS).done:
                self._check()
            read.result()
        a, b = (
            side.loaded(self._present[side.matrix]) if isinstance(side, SourceSide) else side
            for side in (product.a, product.b)
        )
        return dataclasses.replace(product, a=a, b=b)

    def close(self) -> None:
        self._is_closed = True
        self._readers.close()
        self._sequential.close()

    def _latest(self) -> dict[Source, Array]:
        return self._begun[-1].blocks if self._begun else self._present

    def _has_room(self) -> bool:
        steps = [self._present, *(loading.blocks for loading in self._begun)]
        held = {id(block): block.nbytes for blocks in steps for block in blocks.values()}
        more = sum(source.nbytes for source in _sources(self._unbegun) if source not in self._latest())
        return sum(held.values()) + more <= self._room.block_bytes

    def _begin(self) -> None:
        product, self._unbegun = self._unbegun, next(self._products, None)
        assert product is not None
        sources, latest = _sources(product), self._latest()
        new = [source for source in sources if source not in latest]
        kinds = [(source.shape, source.dtype) for source in new]
        self._spare = [block for block in self._spare if (block.shape, block.dtype) in kinds]
        blocks = {source: latest[source] if source in latest else self._block(source) for source in sources}
        reads = [read for source in new for read in self._submit(source, blocks[source])]
        self._begun.append(_Loading(product, blocks, reads))

    def _submit(self, source: Source, block: Array) -> list[Future[None]]:
        crew = self._sequential if source.reader.is_sequential else self._readers
        reads = source.reads(block, self._room.slab_bytes)
        return [crew.submit(functools.partial(self._unless_closed, read)) for read in reads]

    def _unless_closed(self, read: Task) -> None:
        if not self._is_closed:
            read()

    def _block(self, source: Source) -> Array:
        for at, block in enumerate(self._spare):
            if (block.shape, block.dtype) == (source.shape, source.dtype):
                return self._spare.pop(at)
        return np.empty(source.shape, source.dtype)

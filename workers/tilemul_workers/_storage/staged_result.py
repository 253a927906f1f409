"""Writes a result into the caller's open Zarr array, so that a product that fails leaves it as it was.

The new chunks gather under a hidden prefix of the array, and replace the old ones once all are there. An open
array has its own copy of the metadata, so it would not see a switch like that of `ZarrResult`.
"""

import contextlib
import itertools
import os
from pathlib import Path
from typing import Any

import zarr
from zarr.core.sync import sync

from tilemul._contract.dtypes import Array
from tilemul._contract.errors import ConflictError
from tilemul_workers._machine.threads import in_background, in_threads
from tilemul_workers._ops.sink import Write
from tilemul_workers._storage import zarr_format
from tilemul_workers._storage.array_result import InPlaceResult
from tilemul_workers._storage.sliced import folder_of

_STAGE = ".tilemul-stage-"
_MOVED_AT_ONCE = 4


class StagedResult(InPlaceResult):
    """The array's store must be able to list and to delete."""

    _stage: Any = None

    def begin(self, chunks: tuple[int, int], versions: list[str]) -> Write:
        with self._explained("write to"):
            sync(self._remove_stages())
        path = self._array.store_path / (_STAGE + os.urandom(8).hex())
        self._stage = zarr.Array(zarr.AsyncArray(self._array.metadata, path, zarr_format.CONFIG))
        self._folder, self._stage_folder = folder_of(self._array), folder_of(self._stage)
        return super().begin(chunks, versions)

    async def _remove_stages(self) -> None:
        """Removes what a killed process left. A product that is still writing fails at its end."""
        path = self._array.store_path
        for name in [name async for name in path.store.list_dir(path.path) if name.startswith(_STAGE)]:
            with contextlib.suppress(OSError):
                await (path / name).delete_dir()

    def _write(self, where: tuple[slice, ...], values: Array) -> None:
        with self._explained("write to"):
            zarr_format.write(self._stage, where, values)

    def commit(self) -> None:
        """The chunks move on another thread, so that Ctrl-C cannot leave some old and some new."""
        in_background("tilemul-commit", self._replace_chunks).result()

    def _replace_chunks(self) -> None:
        edges = zip(self._array.shape, self._own_chunks, strict=True)
        grid = itertools.product(*(range(-(-length // max(chunk, 1))) for length, chunk in edges))
        keys = [*map(self._array.metadata.encode_chunk_key, grid)]
        with self._turn, self._explained("replace all the chunks of"):
            if sync(self._count_staged()) != len(keys):
                raise ConflictError("another product has begun to write to the array given as out")
            in_threads(_MOVED_AT_ONCE, self._move, keys)
        self.discard()

    async def _count_staged(self) -> int:
        path = self._stage.store_path
        return len([key async for key in path.store.list_prefix(f"{path.path}/")])

    def _move(self, key: str) -> None:
        if self._folder is None or self._stage_folder is None:
            sync((self._array.store_path / key).set(sync((self._stage.store_path / key).get())))
        else:
            target = Path(self._folder, key)
            target.parent.mkdir(parents=True, exist_ok=True)
            Path(self._stage_folder, key).replace(target)

    def discard(self) -> None:
        """Waits for a commit that has begun. What cannot be removed is unseen, until the next product."""
        with self._turn, contextlib.suppress(Exception):
            sync(self._stage.store_path.delete_dir())

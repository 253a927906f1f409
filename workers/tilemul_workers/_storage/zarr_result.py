"""Writes a result to a location, so that it appears whole or not at all.

An object store cannot rename a folder, but it replaces one object atomically. Zarr has several spellings of a
chunk's key. So the new chunks take one that the old array does not use, and lie beside it unseen. Writing
`zarr.json` then switches to them, and the old chunks are deleted afterwards.

Meanwhile a claim says who is writing, and how. The chunks under a claim are whole, so they are also the
record of which tiles are done. A later writer takes the claim over, with yet another spelling, and the
earlier one fails at its next write.
"""

import contextlib
import itertools
import json
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import pydantic
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec

from tilemul._contract.dtypes import BFLOAT16, Array
from tilemul._contract.errors import ConflictError, Error, InvalidRequestError
from tilemul_workers._machine.threads import Task
from tilemul_workers._operands.source import changed_since_job_began
from tilemul_workers._ops.outputs import Extent
from tilemul_workers._ops.sink import Sink, Write
from tilemul_workers._product.product import Product
from tilemul_workers._storage import zarr_format
from tilemul_workers._storage.place import Place
from tilemul_workers._storage.result_axes import ResultAxes
from tilemul_workers._storage.zarr_format import SPELLINGS, spelling_of_key

_CLAIM = ".tilemul-writing"
_WRITER = "tilemul_writer"  # the attribute by which a job knows its own result after a restart


class _Claim(pydantic.BaseModel):
    writer: str  # with "not " before it while nothing may be written under it
    spellings: list[str]  # its own, and then those that others were using
    chunks: tuple[int, int]
    versions: list[str]


def _read_claim(place: Place) -> _Claim | None:
    with contextlib.suppress(pydantic.ValidationError):
        return _Claim.model_validate_json(bytes(place.get(_CLAIM) or b""))
    return None


def _check_claim(place: Place, writer: str) -> None:
    if (claim := _read_claim(place)) is None or claim.writer != writer:
        raise ConflictError(
            f"another product has begun to write to {place.location}, or a node does not see the same storage"
        )


@dataclass(frozen=True)
class _Chunks:
    """The `Write` that travels with the tiles."""

    place: Place
    writer: str
    metadata: dict[str, Any]
    axes: ResultAxes

    def __call__(self, extent: Extent, scores: Array) -> list[Task]:
        array = zarr_format.array_at(self.place, self.metadata)

        def write(where: tuple[slice, ...], values: Array) -> None:
            _check_claim(self.place, self.writer)
            zarr_format.write(array, where, values)

        return self.axes.tasks(write, extent, scores, array.chunks)


class ZarrResult(Sink):
    """Making one checks the location, and changes nothing."""

    _array: Any = None

    def __init__(
        self,
        place: Place,
        product: Product,
        writer: str | None = None,
        will_resume: Callable[[BaseException], bool] = lambda _: False,
    ) -> None:
        """Attempts with the same `writer` go on from each other, after errors for which `will_resume`."""
        self._place, self._product, self._will_resume = place, product, will_resume
        self._axes, self._writer = ResultAxes(product), writer or os.urandom(12).hex()
        if product.signature.dtype == BFLOAT16:
            raise InvalidRequestError("Zarr has no bfloat16; ask for out_dtype='float32'")
        self._survey()

    def _survey(self) -> None:
        place, location = self._place, self._place.location
        self._keys = set(place.entries())
        self._claim = _read_claim(place) if _CLAIM in self._keys else None
        self._old = old = zarr_format.read_metadata(place, self._keys)
        attributes = (old or {}).get("attributes")
        self._is_committed = isinstance(attributes, dict) and attributes.get(_WRITER) == self._writer
        if self._claim and self._claim.writer == self._writer:
            self.chunks = self._claim.chunks
        if old is None:
            leftovers = [*SPELLINGS] if self._claim else ["c/"]
            if any(
                spelling_of_key(key) not in leftovers and not key.startswith(_CLAIM) for key in self._keys
            ):
                raise ConflictError(f"{location} holds something other than a Zarr array; choose another")
        elif not (self._product.options.overwrite or self._is_committed):
            raise ConflictError(f"{location} holds an array already; to replace it, set overwrite")

    def begin(self, chunks: tuple[int, int], versions: list[str]) -> Write:
        self._survey()
        while not (self._is_committed or (self._claim and self._claim.writer == self._writer)):
            self._take_claim(chunks, versions)
        if self._is_committed:
            assert self._old is not None
            self._metadata = self._old
        else:
            assert self._claim is not None
            if self._claim.versions != versions:
                raise changed_since_job_began(self._product.readers)
            self._metadata = self._new_metadata(self._claim)
        self._array = zarr_format.array_at(self._place, self._metadata)
        self.chunks = self._axes.both(self._array.chunks)
        return _Chunks(self._place, self._writer, self._metadata, self._axes)

    def _take_claim(self, chunks: tuple[int, int], versions: list[str]) -> None:
        used = [] if self._old is None else [zarr_format.spelling_of(self._old)]
        used = [*dict.fromkeys(used + (self._claim.spellings if self._claim else []))][: len(SPELLINGS) - 1]
        own = next(spelling for spelling in SPELLINGS if spelling not in used)
        claim = _Claim(writer=f"not {self._writer}", spellings=[own, *used], chunks=chunks, versions=versions)
        if self._place.put(_CLAIM, claim.model_dump_json().encode(), replace=_CLAIM in self._keys):
            self._place.delete([key for key in self._keys if spelling_of_key(key) == own])
            claim.writer = self._writer
            self._place.put(_CLAIM, claim.model_dump_json().encode())
            self._survey()
            _check_claim(self._place, self._writer)
        else:  # another writer came first
            self._survey()
            self._keys.add(_CLAIM)

    def _new_metadata(self, claim: _Claim) -> dict[str, Any]:
        files: dict[str, Any] = {}
        encoding: Any = SPELLINGS[claim.spellings[0]]
        zarr.create_array(
            files,
            shape=self._product.shape,
            dtype=self._product.signature.dtype,
            chunks=self._axes.own(claim.chunks),
            compressors=[BloscCodec(cname="lz4", shuffle="shuffle"), Crc32cCodec()],
            chunk_key_encoding=encoding,
            attributes={_WRITER: self._writer},
            zarr_format=3,
        )
        return dict(json.loads(files["zarr.json"].to_bytes()))

    def _keys_of(self, extent: Extent) -> Iterable[str]:
        assert self.chunks is not None
        (top, bottom, left, right), (height, width) = extent, self.chunks
        grid = range(top // height, -(-bottom // height)), range(left // width, -(-right // width))
        return map(self._array.metadata.encode_chunk_key, itertools.product(*self._axes.own(grid)))

    def has(self, extent: Extent) -> bool:
        return self._is_committed or self._keys.issuperset(self._keys_of(extent))

    def commit(self) -> None:
        place, product = self._place, self._product
        keys, own = set(place.entries()), set(self._keys_of((0, product.a.lines, 0, product.b.lines)))
        if not self._is_committed:
            _check_claim(place, self._writer)
            if missing := own - keys:
                raise ConflictError(f"{place.name_of(min(missing))} was removed while the result was written")
            place.put("zarr.json", json.dumps(self._metadata, indent=2).encode())
        self._is_committed = True
        with contextlib.suppress(Error):  # the result is there, and the next writer removes what is left
            _check_claim(place, self._writer)
            place.delete([key for key in keys if key in (".zarray", ".zattrs")])
            place.delete([key for key in keys - own if spelling_of_key(key) is not None or _is_draft(key)])
            place.delete([_CLAIM])

    def revoke(self, error: BaseException) -> bool:
        if self._will_resume(error):
            return False
        self._revoked = None
        with contextlib.suppress(Error):  # what cannot be removed now stays unseen, until the next writer
            self._survey()  # the commit may have arrived, though its answer did not
            is_own = self._claim and self._claim.writer.removeprefix("not ") == self._writer
            if self._claim and is_own and not self._is_committed:
                self._revoked = self._claim.model_copy(update={"writer": f"not {self._writer}"})
                self._place.put(_CLAIM, self._revoked.model_dump_json().encode())
        return True

    def discard(self) -> None:
        with contextlib.suppress(Error):
            if self._is_committed and self._array is not None:
                self.commit()  # which has yet to remove the old chunks
            elif self._revoked and self._revoked == _read_claim(self._place):
                own = self._revoked.spellings[0]
                others = [key for key in self._place.entries() if spelling_of_key(key) is not None]
                self._place.delete([x for x in others if self._old is None or spelling_of_key(x) == own])
                self._place.delete([_CLAIM])


def _is_draft(key: str) -> bool:
    return key.startswith((_CLAIM, "zarr.json")) and key.endswith(".partial")

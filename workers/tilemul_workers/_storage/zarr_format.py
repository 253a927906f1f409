"""Zarr arrays in a `Place`: their keys, their metadata, and the `zarr` array that decodes them."""

import asyncio
import contextlib
import functools
import json
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, NoReturn

import zarr
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.buffer import cpu
from zarr.storage import LocalStore, MemoryStore, StorePath

from tilemul._contract.dtypes import Array
from tilemul._contract.errors import BadFileError, Error
from tilemul_workers._machine.threads import in_background
from tilemul_workers._storage.place import Place

_MOST_METADATA_BYTES = 16 << 20
# A codec's name selects code to run, and numcodecs has one that unpickles.
_CODECS = frozenset(
    [
        "adler32",
        "astype",
        "bitround",
        "blosc",
        "bytes",
        "bz2",
        "crc32",
        "crc32c",
        "delta",
        "fixedscaleoffset",
        "fletcher32",
        "gzip",
        "jenkins_lookup3",
        "lz4",
        "lzma",
        "packbits",
        "pcodec",
        "quantize",
        "sharding_indexed",
        "shuffle",
        "transpose",
        "zfpy",
        "zlib",
        "zstd",
    ]
)

CONFIG: Any = {"write_empty_chunks": True, "order": "C"}
"""Every chunk is written, so that a missing one shows."""

METADATA_KEYS = ("zarr.json", ".zarray")

SPELLINGS = {
    "c/": {"name": "default", "configuration": {"separator": "/"}},
    "c.": {"name": "default", "configuration": {"separator": "."}},
    "": {"name": "v2", "configuration": {"separator": "."}},
}
"""The standard ways to spell a chunk's key, by what comes before its first number."""

_ASYNC_NAMES = {"__setitem__": "setitem"}
_CHUNK_KEY = re.compile(r"(c/|c\.|)\d+([./]\d+)*(\.\w+\.partial)?")


def spelling_of_key(key: str) -> str | None:
    """None if the key is not that of a chunk, or of a chunk's unfinished file."""
    return found[1] if (found := _CHUNK_KEY.fullmatch(key)) else None


def spelling_of(metadata: dict[str, Any]) -> str:
    match metadata.get("chunk_key_encoding"):
        case {"name": "default", "configuration": {"separator": "."}}:
            return "c."
        case {"name": "default"} | "default":
            return "c/"
    return ""


def read_metadata(place: Place, keys: Collection[str]) -> dict[str, Any] | None:
    """The metadata of the array that has these keys. None if they are not Zarr's. A group is an error."""
    if (key := next((key for key in (*METADATA_KEYS, ".zgroup") if key in keys), None)) is None:
        return None
    try:
        metadata = json.loads(bytes(place.require(key, slice(0, _MOST_METADATA_BYTES))))
        is_group = key == ".zgroup" or metadata.get("node_type") == "group"
    except (ValueError, AttributeError, RecursionError):
        raise BadFileError(f"{place.name_of(key)} is damaged: it is not a JSON object") from None
    if is_group:
        raise BadFileError(f"{place.location} is a Zarr group; name an array in it")
    return dict(metadata)


def _codec_names(value: Any) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from [item] if isinstance(item, str) else _codec_names(item)
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from [str(item)] if name in ("id", "name") else _codec_names(item)


def array_at(place: Place, metadata: dict[str, Any]) -> "zarr.Array[Any]":
    """The array with this metadata, which is not read from the place again."""
    try:
        for name in _codec_names({key: metadata.get(key) for key in ("codecs", "compressor", "filters")}):
            if name.removeprefix("numcodecs.") not in _CODECS:
                raise BadFileError(f"{place.location} uses the codec {name[:60]!r}, which is not supported")
        return zarr.Array(zarr.AsyncArray(dict(metadata), StorePath(_Chunks(place)), CONFIG))  # type: ignore[call-overload]
    except Error:
        raise
    except Exception as error:
        raise BadFileError(f"the metadata of {place.location} cannot be used: {str(error)[:200]!r}") from None


class _InlineLoop(asyncio.SelectorEventLoop):
    """An event loop that runs on its own thread what others hand to a pool."""

    async def run_in_executor(self, _: object, work: Callable[..., Any], *arguments: Any) -> Any:  # type: ignore[override]
        return work(*arguments)


def _run(array: Any, method: str, *arguments: Any, **options: Any) -> None:
    """Calls a method of an array, with its codecs on this thread if its store works on any event loop.

    Zarr's own loop does the copying and checksums of all callers on one thread, and each thread of its pool
    keeps freed chunks in a heap of its own.
    """
    is_free = isinstance(array.store, _Chunks | LocalStore | MemoryStore)
    with contextlib.suppress(RuntimeError):
        is_free &= not asyncio.get_running_loop()
    if not is_free:
        getattr(array, method)(*arguments, **options)
        return
    with asyncio.Runner(loop_factory=_InlineLoop) as runner:
        runner.run(getattr(array.async_array, _ASYNC_NAMES.get(method, method))(*arguments, **options))


def read_into(array: Any, out: Array, where: tuple[slice, ...]) -> None:
    """Decodes a part of a Zarr array straight into `out`."""
    _run(array, "get_orthogonal_selection", where, out=cpu.NDBuffer.from_numpy_array(out))


def write(array: Any, where: tuple[slice, ...], values: Array) -> None:
    _run(array, "__setitem__", where, values)


class _Chunks(Store):
    """What `zarr` needs of a place, to read and write the chunks of an array that is open."""

    supports_writes, supports_deletes, supports_listing = True, False, False

    def __init__(self, place: Place) -> None:
        super().__init__()
        self._place = place

    def __eq__(self, other: object) -> bool:
        return self is other

    async def get(self, key: str, prototype: Any, byte_range: ByteRequest | None = None) -> Any:
        match byte_range:
            case None:
                part = slice(None)
            case RangeByteRequest():
                part = slice(byte_range.start, byte_range.end)
            case OffsetByteRequest():
                part = slice(byte_range.offset, None)
            case _:
                part = slice(-byte_range.suffix, None)
        data = await self._call(self._place.get, key, part)
        return None if data is None else prototype.buffer.from_bytes(data)

    async def set(self, key: str, value: Any) -> None:
        await self._call(self._place.put, key, value.as_numpy_array().data)

    async def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Requests to a remote store wait side by side."""
        if not self._place.is_remote:
            return method(*arguments)
        return await asyncio.wrap_future(
            in_background("tilemul-store", functools.partial(method, *arguments))
        )

    def _refuse(self, *_: Any) -> NoReturn:
        raise NotImplementedError

    get_partial_values = exists = delete = list = list_prefix = list_dir = _refuse  # type: ignore[assignment]

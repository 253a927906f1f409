"""The requests that create, change and search collections. Their names and rows are checked already."""

import os
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any, TypeVar

from tilemul._contract.collections import CollectionRecord, Id
from tilemul._contract.dtypes import Array
from tilemul._contract.errors import BadFileError
from tilemul._contract.hits import Hits
from tilemul._contract.raw import Body, Buffer
from tilemul._contract.records import MatrixRecord
from tilemul._contract.wire import collection_encoding as encoding, collection_replies as replies, tensors
from tilemul._contract.wire.collection_replies import Rows
from tilemul._contract.wire.collection_requests import Edit
from tilemul._http.channel import Channel, Reply
from tilemul._sdk.bodies import post
from tilemul._sdk.operands import Where

T = TypeVar("T")


def _path(name: str, *action: str) -> str:
    return "/".join(["/v1/collections", name, *action])  # a checked name needs no quoting


def _idempotency() -> dict[str, str]:
    return {"Idempotency-Key": os.urandom(16).hex()}


class RemoteCollections(Channel):
    """The part of `Remote` that calls `/v1/collections`."""

    async def create_collection(
        self, name: str, settings: Mapping[str, Any]
    ) -> tuple[CollectionRecord, bool]:
        """Returns the collection, and whether it is new."""
        reply = await self.fetch(post(_path(name), encoding.encode(settings), _idempotency(), "PUT"))
        return reply.parse(CollectionRecord), reply.status == HTTPStatus.CREATED

    async def find_collection(self, name: str) -> CollectionRecord:
        return await self.fetch_json("GET", _path(name), CollectionRecord)

    async def find_collections(self) -> list[CollectionRecord]:
        return await self.fetch_list("collections", CollectionRecord)

    async def drop_collection(self, name: str) -> None:
        await self.delete(_path(name))

    async def upsert(self, name: str, ids: list[Id], vectors: Array, texts: list[bytes] | None) -> None:
        body = encoding.encode_upsert(ids, vectors, texts, vectors.dtype.name)
        (await self.fetch(post(_path(name, "upsert"), body))).parse(replies.Upserted)

    async def delete_rows(self, name: str, ids: list[Id] | None, where: Where) -> int:
        body, headers = encoding.encode({"ids": ids, "where": where}), _idempotency()
        return (await self.fetch(post(_path(name, "delete"), body, headers))).parse(replies.Deleted).deleted

    async def update_rows(self, name: str, ids: list[Id] | None, where: Where, edit: Edit) -> int:
        body, headers = encoding.encode_update(ids, where, edit), _idempotency()
        return (await self.fetch(post(_path(name, "update"), body, headers))).parse(replies.Updated).updated

    async def get_rows(self, name: str, ids: list[Id]) -> Rows:
        body = encoding.encode({}, ids=encoding.id_tensor(ids))
        return (await self._ask_for_tensors(name, "get", body, replies.decode_rows))[0]

    async def count_rows(self, name: str, where: Where) -> int:
        return (await self._ask(name, "count", where=where)).parse(replies.Counted).count

    async def page(self, name: str, where: Where, after: str | None, limit: int) -> tuple[Rows, str | None]:
        body = encoding.encode({"where": where, "after": after, "limit": limit})
        return await self._ask_for_tensors(name, "rows", body, replies.decode_rows)

    async def search(self, name: str, queries: Array | None, members: Mapping[str, Any]) -> Hits | list[Hits]:
        body = encoding.encode(members, queries=queries)
        return await self._ask_for_tensors(name, "search", body, replies.decode_hits)

    async def to_matrix(
        self, name: str, stored_as: str | None, where: Where
    ) -> tuple[MatrixRecord, list[Id]]:
        reply = await self._ask(name, "matrix", name=stored_as, where=where)
        try:
            return replies.decode_exported(reply.body)
        except ValueError:
            raise reply.foreign() from None

    async def _ask(self, collection: str, action: str, **members: Any) -> Reply:
        return await self.fetch(post(_path(collection, action), encoding.encode(members)))

    async def _ask_for_tensors(self, name: str, action: str, body: Body, decode: Callable[[Buffer], T]) -> T:
        reply = await self.fetch(post(_path(name, action), body, {"Accept": tensors.MEDIA_TYPE}))
        try:
            return decode(reply.body)
        except BadFileError as error:
            raise reply.foreign() from error

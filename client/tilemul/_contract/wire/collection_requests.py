"""Checked requests to a collection: rows to write, an edit of metadata, and a search."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tilemul._contract import collections as checks
from tilemul._contract.collections import Id
from tilemul._contract.dtypes import Array
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.json_text import from_json

_FOREIGN_OPERATORS = "$id", "$set", "$unset", "$inc", "$push"  # as fields, they could only be a mistake


@dataclass(frozen=True, eq=False)
class Upsert:
    """Rows to write. The ids are distinct, and the vectors finite and of the collection's type."""

    ids: list[Id]
    vectors: Array  # may be a view of the body
    texts: list[bytes]  # each row's metadata as compact JSON, with no line break


@dataclass(frozen=True, eq=False)
class Edit:
    """What an update does to each row's metadata. The values are of JSON's own types."""

    set: dict[str, Any]
    unset: list[str]

    @classmethod
    def checked(cls, values: Any, unset: Any) -> "Edit":
        """Checks `set` and `unset`, of which one may be None. A missing value, such as NaN, unsets."""
        names = [] if unset is None else checks.listed(unset, "unset")
        if not isinstance(values := {} if values is None else values, Mapping):
            raise InvalidRequestError("set must map the names of fields to their values")
        if not all(isinstance(name, str) for name in (*names, *values)):
            raise InvalidRequestError("set and unset name fields by strings")
        if not (values or names):
            raise InvalidRequestError("say what to change, with fields in `set` or `unset`")
        if both := next(([name] for name in names if name in values), None):
            raise InvalidRequestError(f"the field {both[0][:60]!r} is in both set and unset")
        if operator := next((name for name in values if name in _FOREIGN_OPERATORS), None):
            raise InvalidRequestError(f"set takes fields and their values, and {operator} is none")
        try:
            fields = from_json(checks.metadata_texts([values])[0])
        except InvalidRequestError as error:
            raise InvalidRequestError(f"set: {str(error).partition(': ')[2]}") from None
        if len(fields) + len(names) > checks.MAX_EDITED_FIELDS:
            raise InvalidRequestError(f"one update changes at most {checks.MAX_EDITED_FIELDS:,} fields")
        return cls(fields, [*names, *(name for name in values if name not in fields)])

    @property
    def names(self) -> frozenset[str]:
        return frozenset([*self.set, *self.unset])


@dataclass(frozen=True, eq=False)
class Search:
    """A search by `queries`, a matrix, by `texts`, or by both. `single`: it was given as one query."""

    queries: Array | None
    single: bool
    k: int
    where: Any
    threshold: float | None
    exclude: list[list[Id]] | None  # one list a query
    with_metadata: bool
    texts: list[str] | None = None
    group_by: str | None = None
    group_size: int = 1
    offset: int = 0
    with_vectors: bool = False

    @property
    def count(self) -> int:
        """How many queries it has."""
        return len(self.texts or ()) if self.queries is None else len(self.queries)

    @property
    def is_hybrid(self) -> bool:
        return self.queries is not None and self.texts is not None

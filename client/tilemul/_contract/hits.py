"""What a search of a collection returns."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilemul._contract.collections import Id
from tilemul._contract.dtypes import Array


class Hit(NamedTuple):
    """One row that a search found."""

    id: Id
    score: float
    metadata: dict[str, Any] | None


@dataclass(frozen=True, eq=False)
class Hits:
    """One query's results, best first. `metadata` and `vectors` are None if they were not asked for.

    for hit in docs.search(text="tile cache"):
        print(hit.id, hit.score, hit.metadata)
    """

    ids: list[Id]
    scores: Array
    metadata: list[dict[str, Any]] | None
    vectors: Array | None = None

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[Hit]:
        return map(Hit, self.ids, self.scores.tolist(), self.metadata or itertools.repeat(None))

    def to_pandas(self) -> Any:
        """A `DataFrame` with `id`, `score`, each field of the metadata, and `vector` if it was asked for.

        A field with one of those three names becomes `metadata.id` and so on.
        """
        import pandas

        own: dict[str, Any] = {"id": self.ids, "score": self.scores.tolist()}
        last = {} if self.vectors is None else {"vector": list(self.vectors)}
        fields = dict.fromkeys(name for row in self.metadata or () for name in row)
        for field in fields:
            name = field
            while name in own or name in last or (name != field and name in fields):
                name = f"metadata.{name}"
            own[name] = pandas.Series(values := [row.get(field) for row in self.metadata or ()])
            if (
                any(type(value) is int and abs(value) > 2**53 for value in values)
                and own[name].dtype.kind == "f"
            ):
                own[name] = pandas.Series(values, dtype=object)  # a float would round it
        return pandas.DataFrame(own | last)

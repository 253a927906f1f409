"""Where a sealed segment belongs. Its labels end with this, so a repair can place it without the database.

It is a JSON object, its length as two bytes, and a zero. Labels of format 2 lack it, and end in a line feed.
"""

import json
from typing import NamedTuple

from tilemul._contract.dtypes import Array


class Origin(NamedTuple):
    collection: int
    name: str
    metric: str
    text_field: str | None = None
    language: str | None = None
    serial: int = 0  # its first. That of a large upsert may be too low, if other writes came in between
    rows: int = 0
    vectors: str = ""  # the id of that content

    def encode(self) -> bytes:
        text = json.dumps(self._asdict()).encode()
        return text + len(text).to_bytes(2, "little") + b"\0"


def split_origin(stored: Array) -> tuple[Array, Origin | None]:
    """Takes stored labels apart. Raises `ValueError` or `TypeError` for other bytes that end in a zero."""
    if stored[-1]:
        return stored, None
    start = len(stored) - 3 - int.from_bytes(stored[-3:-1].tobytes(), "little")
    return stored[:start], Origin(**json.loads(stored[start:-3].tobytes()))

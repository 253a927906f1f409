"""An upsert's metadata as JSON, without a second copy of all its long texts."""

from typing import Any

from tilemul._contract.collections import MAX_METADATA_DEPTH, metadata_texts
from tilemul._contract.metadata import is_plain

_RUN_ROWS = 128
_KEPT_BYTES, _LONG_BYTES = 4 << 20, 256  # beyond the first, rows that are longer than the second are dropped


class MetadataTexts:
    """Checks every row at once. Long rows are encoded again when their batch is sent."""

    def __init__(self, rows: list[Any]) -> None:
        self._rows, self._texts, total_bytes = rows, list[bytes](), 0
        self.lengths: list[int] = []
        for start in range(0, len(rows), _RUN_ROWS):
            texts = metadata_texts(run := rows[start : start + _RUN_ROWS], start)
            self.lengths += map(len, texts)
            total_bytes += (nbytes := sum(self.lengths[start:]))
            is_long = total_bytes > _KEPT_BYTES and nbytes > _LONG_BYTES * len(run)
            # A row that is not plain may hold an iterator, which can be read only once.
            self._texts += [b""] * len(run) if is_long and is_plain(run, MAX_METADATA_DEPTH) else texts

    def kept(self, batch: slice) -> list[bytes] | None:
        """These rows' texts, or None if they must be `encoded`."""
        texts = self._texts[batch]
        return texts if all(texts) else None

    def encoded(self, batch: slice) -> list[bytes]:
        texts = self._texts[batch]
        dropped = (row for row, text in zip(self._rows[batch], texts, strict=True) if not text)
        again = iter(metadata_texts(dropped))
        return [text or next(again) for text in texts]

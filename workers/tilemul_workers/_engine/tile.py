"""One call's worth of work for an engine: a rectangle of the result, over at most one group of depth."""

from dataclasses import dataclass

from tilemul_workers._engine.forms import CsrRows, ShardLayout
from tilemul_workers._product.epilogue import Epilogue
from tilemul_workers._product.outputs import TopK
from tilemul_workers._types import Array


@dataclass(frozen=True, eq=False)
class Tile:
    """It travels with its buffers: first the narrow side, then the wide side's shards, which are neighbours.

    The engine trusts it. The result is `{"result": ...}`, or `{"values": ..., "indices": ...}` for top-k,
    with indices that count from the tile's own edge.
    """

    scheme: str
    narrow: ShardLayout | None  # None: the buffer is a plain 2-D array
    wide: tuple[ShardLayout, ...]
    rows: range  # within the narrow buffer
    columns: range  # counted from the first shard's first line, and starting on a panel's edge
    epilogue: Epilogue
    transposed: bool = False  # the result is columns by rows
    top_k: TopK | None = None
    items: int = 1  # a stack: item i pairs the i-th run of `rows` with the i-th run of whole panels
    family: str | None = None
    traversal: str = "auto"
    expected_seconds: float = 0.0

    @property
    def depth(self) -> int:
        return self.wide[0].depth

    @property
    def result_shape(self) -> tuple[int, int]:
        rows, columns = self.items * len(self.rows), len(self.columns)
        return (columns, rows) if self.transposed else (rows, columns)

    def narrow_lines(self, buffer: Array) -> Array | CsrRows:
        start, stop = self.rows.start, self.rows.start + self.items * len(self.rows)
        if self.narrow is None:
            return buffer[start:stop]
        if self.narrow.form == "rows":
            return self.narrow.view(buffer, "rows")[start:stop]
        data, indices, indptr = (self.narrow.view(buffer, name) for name in CsrRows._fields)
        return CsrRows(data, indices, indptr[start : stop + 1])

"""A product as it was asked for, before any check."""

from dataclasses import dataclass

from tilemul._contract.options import Options
from tilemul_workers._operands.operand import Operand


@dataclass(frozen=True, eq=False)
class ProductRequest:
    """Two operands and their options. A string is a stored name or id, or a location, yet to be looked up."""

    a: Operand | str
    b: Operand | str
    options: Options
    tensor: str | None = None  # the column to read, of Parquet files at a location

    @property
    def notes(self) -> list[str]:
        """What was skipped in the operands' files."""
        named = (("a", self.a), ("b", self.b))
        return [f"{name}: {note}" for name, x in named if not isinstance(x, str) for note in x.notes]

"""A product as it was asked for: decoded, but with its names not yet resolved."""

from dataclasses import dataclass

from tilemul._options import Options
from tilemul_service._formats import Reading


@dataclass(frozen=True, eq=False)
class Order:
    a: Reading | str  # a string is a stored name or id
    b: Reading | str
    options: Options

    @property
    def notes(self) -> list[str]:
        """What was skipped in the operands' files."""
        sides = (("a", self.a), ("b", self.b))
        return [f"{side}: {note}" for side, read in sides if not isinstance(read, str) for note in read.notes]

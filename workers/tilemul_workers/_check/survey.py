"""What a look at a whole folder finds, and the rows that a repair would keep."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tilemul._contract.kinds import AnyMatrix
from tilemul_workers._store.content_files import content_file, matrix_in
from tilemul_workers._store.schema import Row, content_path
from tilemul_workers._store.verified import VerifiedFile


class Finding(NamedTuple):
    """One thing that is wrong, and what a repair does about it."""

    subject: str
    fault: str
    outcome: str
    rows_lost: int = 0  # of a collection


@dataclass
class Survey:
    """Gathers the findings about a folder."""

    root: Path
    files: set[str]  # all that lie in the folder
    findings: list[Finding] = field(default_factory=list)
    kept: list[Row] = field(default_factory=list)
    rows: int = 0  # the live ones, of all collections
    _checked: dict[str, VerifiedFile | None] = field(default_factory=dict)

    def content(self, id: str) -> AnyMatrix | None:
        """A stored content, or None if its file is damaged or missing. Each file is hashed once."""
        if id not in self._checked:
            file = content_file(self.root, id)
            self._checked[id] = file if self.passes(content_path(id), file) else None
        opened = (known := self._checked[id]) and known.open(f"the file of {id}", "check again")
        return matrix_in(opened[0]) if opened else None

    def passes(self, path: str, file: VerifiedFile) -> bool:
        """True if one of the folder's files matches its hash."""
        return path in self.files and file.is_sound()

    def fault_of(self, path: str) -> str:
        """Words for a file that did not pass."""
        return f"{path} is {'damaged' if path in self.files else 'missing'}"

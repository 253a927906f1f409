"""Checks stored matrices, and takes in the intact files that nothing lists."""

import json
import time
from collections import defaultdict
from collections.abc import Iterable

from tilemul._contract.csr import Csr
from tilemul._contract.kinds import AnyMatrix, stored_type
from tilemul_workers._check.salvage import Salvage
from tilemul_workers._check.survey import Finding, Survey
from tilemul_workers._store.schema import MatrixRow, NameRow, content_path


def _row_of(id: str, matrix: AnyMatrix, *, kept: bool) -> MatrixRow:
    shape, now = json.dumps(matrix.shape), time.time()
    return MatrixRow(id, shape, stored_type(matrix), isinstance(matrix, Csr), matrix.nbytes, now, now, kept)


def check_matrices(survey: Survey, database: Salvage) -> None:
    rows, names = {row.id: row for row in database.of(MatrixRow)}, defaultdict[str, list[NameRow]](list)
    for name in database.of(NameRow):
        names[name.id].append(name)
    for id in sorted(rows.keys() | names.keys()):
        if (matrix := survey.content(id)) is None:
            subject = "matrix " + (", ".join(sorted(each.name for each in names[id])) or id)
            survey.findings.append(Finding(subject, survey.fault_of(content_path(id)), "it is lost"))
            continue
        row = rows.get(id) or _row_of(id, matrix, kept=False)
        if not (names[id] or row.kept or database.is_whole):  # its name may be among the lost rows
            survey.findings.append(Finding(f"matrix {id}", "it has no name", "it is kept under its id"))
            row = row._replace(kept=True)
        survey.kept += row, *names[id]


def take_in(survey: Survey, ids: Iterable[str]) -> None:
    """Lists intact contents as matrices without names."""
    for id in ids:
        if (matrix := survey.content(id)) is not None:
            survey.kept.append(row := _row_of(id, matrix, kept=True))
            fault = f"the database does not list this {' x '.join(map(str, matrix.shape))} {row.dtype}"
            survey.findings.append(Finding(f"matrix {id}", fault, "it is kept under its id"))

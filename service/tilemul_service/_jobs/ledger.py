"""The durable side of jobs: their rows, and their request and result files. Every call blocks.

A file is published before the row that lists it is written, and removed after that row has changed. So a
crash can leave a file that no row lists, which the next start removes, but never a row without its file.
"""

import copy
import time
from datetime import datetime
from pathlib import Path
from typing import cast

from tilemul._contract.errors import ConflictError, ExpiredError, NotFoundError
from tilemul._contract.files import FileBytes
from tilemul._contract.options import parse_options
from tilemul._contract.wire import messages, query, tensors
from tilemul_service._jobs.row import JobRow
from tilemul_service._requests.products import AcceptedProduct
from tilemul_workers import (
    Draft,
    FileMapping,
    Folder,
    Journal,
    LedgerRow,
    Operand,
    ProductRequest,
    Result,
    Source,
    TraceRow,
    VerifiedFile,
    Writer,
    checked_after,
    digest_of_bytes,
    request_path,
    result_path,
)

_SHORT_ID_LENGTH = 8  # as the dashboard shows it
_JOURNAL_SUFFIX = ".tiles"
_IF_DAMAGED = "submit the job again"


def _publish(draft: Draft, path: Path) -> VerifiedFile:
    file = VerifiedFile(path, digest_of_bytes(tensors.decode(draft.mapping())))
    file.publish(draft)
    return file


def _seconds(moment: datetime | None) -> float | None:
    return None if moment is None else moment.timestamp()


def _stored(number: int, row: JobRow) -> LedgerRow:
    job, key = row.job, row.submission.idempotency_key
    return LedgerRow(
        number, job.id, key, _seconds(job.expires), _seconds(job.finished), row.model_dump_json()
    )


def _side(operand: Operand, ref: str | None) -> messages.WireOperand:
    data: object = operand.data
    return str(ref) if isinstance(data, Source) else operand.stored_id or operand.data


def _as_given(side: messages.WireOperand | None, mapping: FileMapping) -> Operand | str:
    assert side is not None
    assert not isinstance(side, FileBytes)
    return side if isinstance(side, str) else Operand(side, mappings=[mapping])


class Ledger:
    """The jobs table and the jobs folder, kept in step."""

    def __init__(self, folder: Folder) -> None:
        self._database, self._disk, self._root = folder.database, folder.disk, folder.root
        self._results: dict[str, VerifiedFile] = {}  # remembers which have been checked
        self._journals: dict[str, Journal] = {}

    def recover(self) -> list[JobRow]:
        """Returns the unfinished jobs, oldest first, and removes the journals of all others."""
        rows = self._select("WHERE finished IS NULL ORDER BY number")
        journals = {*(self._root / "jobs").glob(f"*{_JOURNAL_SUFFIX}")}
        for path in journals - {self._journal_path(row.job.id) for row in rows}:
            path.unlink()
        return rows

    def journal(self, id: str) -> Journal:
        """An unfinished job's. It has no file until something is recorded."""
        if id not in self._journals:
            self._journals[id] = Journal(self._journal_path(id), self._disk)
        return self._journals[id]

    def get(self, id: str) -> JobRow:
        """The job with this id, or the only one whose id starts with these eight or more characters."""
        last = id + "~" if len(id) >= _SHORT_ID_LENGTH else id
        found = self._select("WHERE id BETWEEN ? AND ? LIMIT 2", id, last)
        if len(found) > 1:
            raise ConflictError(f"the ids of several jobs start with {id!r}; give the whole id")
        if not found:
            raise NotFoundError(f"no job has the id {id[:80]!r}; finished jobs are forgotten after a while")
        return found[0]

    def with_key(self, idempotency_key: str) -> JobRow | None:
        return next(iter(self._select("WHERE idempotency_key = ?", idempotency_key)), None)

    def page(self, limit: int, after: int) -> tuple[list[JobRow], str | None]:
        """Lists some jobs, newest first, and says where the next page starts."""
        rows = self._database.select(
            LedgerRow, "WHERE number < ? ORDER BY number DESC LIMIT ?", after, limit + 1
        )
        following = str(rows[limit - 1].number) if len(rows) > limit else None
        return [JobRow.model_validate_json(row.record) for row in rows[:limit]], following

    def trace(self, id: str) -> str | None:
        return next((row.trace for row in self._database.select(TraceRow, "WHERE id = ?", id)), None)

    def add(self, row: JobRow, accepted: AcceptedProduct) -> JobRow:
        """Keeps the job with its inline operands, and gives its row the request's digest."""
        path = self._request_path(row.job.id)
        self._disk.check_room(accepted.result_bytes)
        options = query.given(accepted.options) | (
            {} if accepted.tensor is None else {"tensor": accepted.tensor}
        )
        body = messages.encode_request(
            _side(accepted.a, accepted.a_ref), _side(accepted.b, accepted.b_ref), options
        )
        try:
            with self._disk.draft_of(body) as draft:
                accepted.check_files()  # stored options were copied into it
                row = row.model_copy(update={"request_digest": _publish(draft, path).digest})
            self._database.write(lambda rows: rows.put(_stored(rows.number, row)))
        except BaseException:
            self._disk.remove(path)
            raise
        return row

    def read_request(self, row: JobRow) -> ProductRequest:
        file = VerifiedFile(self._request_path(row.job.id), row.request_digest)
        _, mapping = file.open("the job's request", _IF_DAMAGED)
        with checked_after([mapping]):
            request = messages.decode_request(mapping)
            assert request is not None
            tensor = request.options.pop("tensor", None)
            options = parse_options(copy.deepcopy(request.options))
        return ProductRequest(_as_given(request.a, mapping), _as_given(request.b, mapping), options, tensor)

    def publish_result(self, id: str, draft: Draft) -> str:
        """Makes the draft the job's result file, and returns its digest."""
        self._results[id] = file = _publish(draft, self._result_path(id))
        return file.digest

    def read_result(self, row: JobRow) -> tuple[Result, FileMapping]:
        """The result as views of its file, and that file's mapping."""
        job = row.job
        if job.expires is None or row.result_digest is None or job.expires.timestamp() <= time.time():
            raise ExpiredError(f"the result of job {job.id} is no longer kept; submit the job again")
        unchecked = VerifiedFile(self._result_path(job.id), row.result_digest)
        known = self._results.setdefault(job.id, unchecked)
        file, mapping = known.open(f"the result of job {job.id}", _IF_DAMAGED)
        with checked_after([mapping]):
            return cast(Result, {name: file.matrix(name) for name in job.outputs}), mapping

    def update(self, row: JobRow, trace: str | None = None) -> None:
        """Saves the row, and removes the files that it no longer needs."""
        job = row.job

        def change(rows: Writer) -> None:
            for known in rows.select(LedgerRow, "WHERE id = ?", job.id):
                rows.put(_stored(known.number, row))
                if trace is not None:
                    rows.put(TraceRow(job.id, trace))

        if job.finished is None:
            self._database.write(change)
        else:
            self._database.write_removal(change)
            self._disk.remove(self._request_path(job.id))
            if journal := self._journals.pop(job.id, None):
                journal.remove()
            if job.expires is None:
                self._results.pop(job.id, None)
                self._disk.remove(self._result_path(job.id))

    def expire(self, finished_before: float) -> None:
        """Removes the results whose time has come, and forgets old jobs that have none."""
        for row in self._select("WHERE expires <= ?", time.time()):
            self.update(row.with_job(expires=None))

        def forget(rows: Writer) -> None:
            old = "WHERE finished < ? AND expires IS NULL"
            rows.delete(TraceRow, f"WHERE id IN (SELECT id FROM jobs {old})", finished_before)
            rows.delete(LedgerRow, old, finished_before)

        self._database.write_removal(forget)

    def _select(self, clauses: str, *parameters: object) -> list[JobRow]:
        rows = self._database.select(LedgerRow, clauses, *parameters)
        return [JobRow.model_validate_json(row.record) for row in rows]

    def _request_path(self, id: str) -> Path:
        return self._root / request_path(id)

    def _journal_path(self, id: str) -> Path:
        return self._request_path(id).with_suffix(_JOURNAL_SUFFIX)

    def _result_path(self, id: str) -> Path:
        return self._root / result_path(id)

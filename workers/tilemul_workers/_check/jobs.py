"""Checks jobs' requests and results."""

import json
from datetime import UTC, datetime

from tilemul._contract.errors import DamagedDataError
from tilemul._contract.records import Problem
from tilemul_workers._check.salvage import Salvage
from tilemul_workers._check.survey import Finding, Survey
from tilemul_workers._store.schema import (
    LedgerRow,
    TraceRow,
    content_path,
    operands_of,
    request_path,
    result_path,
)
from tilemul_workers._store.verified import VerifiedFile


def check_jobs(survey: Survey, database: Salvage) -> None:
    jobs = database.of(LedgerRow)
    survey.kept += [_checked(survey, job) for job in jobs]
    ids = {job.id for job in jobs}
    survey.kept += [trace for trace in database.of(TraceRow) if trace.id in ids]


def _checked(survey: Survey, job: LedgerRow) -> LedgerRow:
    """The job's row, changed so that it lists no damaged file."""
    record = json.loads(job.record)

    def passes(path: str, digest: str) -> bool:
        return survey.passes(path, VerifiedFile(survey.root / path, record[digest]))

    if job.finished is None:
        damaged = [content_path(id) for id in operands_of(job) if survey.content(id) is None]
        damaged += [] if passes(request_path(job.id), "request_digest") else [request_path(job.id)]
        if not damaged:
            return job
        survey.findings.append(Finding(f"job {job.id}", survey.fault_of(damaged[0]), "the job fails"))
        now, error = datetime.now(UTC), DamagedDataError("the job's operands were damaged; submit it again")
        record["job"] |= {"state": "failed", "finished": now.isoformat(), "error": dict(Problem.of(error))}
        return job._replace(finished=now.timestamp(), record=json.dumps(record))
    if job.expires is None or passes(result_path(job.id), "result_digest"):
        return job
    survey.findings.append(
        Finding(f"job {job.id}", survey.fault_of(result_path(job.id)), "its result is lost")
    )
    record["job"]["expires"] = None
    return job._replace(expires=None, record=json.dumps(record))

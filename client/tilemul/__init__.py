"""Store a big matrix once, then multiply against it from any process or machine.

with tilemul.local() as tm:  # or tilemul.Client(url)
    w = tm.put(weights, name="weights")
    y = x @ w
"""

from tilemul._contract.errors import (
    BadFileError,
    BusyError,
    ConflictError,
    ConnectionFailedError,
    DamagedDataError,
    DeadlineError,
    Error,
    ExpiredError,
    ForbiddenError,
    InvalidRequestError,
    JobCancelledError,
    NotFoundError,
    ResultOverflowError,
    ServerError,
    StorageFullError,
    TooLargeError,
    UnauthorizedError,
    UnavailableError,
    WaitTimeoutError,
)
from tilemul._contract.reports import CacheInfo, ClusterInfo, Pruned, SidePlan, WorkerInfo
from tilemul._contract.version import VERSION
from tilemul._display.plan import Plan
from tilemul._sdk.async_client import AsyncClient
from tilemul._sdk.client import Client
from tilemul._sdk.job import AsyncJob, Job
from tilemul._sdk.local import local
from tilemul._sdk.matrix import AsyncMatrix, Matrix

__version__ = VERSION

__all__ = [
    "AsyncClient",
    "AsyncJob",
    "AsyncMatrix",
    "BadFileError",
    "BusyError",
    "CacheInfo",
    "Client",
    "ClusterInfo",
    "ConflictError",
    "ConnectionFailedError",
    "DamagedDataError",
    "DeadlineError",
    "Error",
    "ExpiredError",
    "ForbiddenError",
    "InvalidRequestError",
    "Job",
    "JobCancelledError",
    "Matrix",
    "NotFoundError",
    "Plan",
    "Pruned",
    "ResultOverflowError",
    "ServerError",
    "SidePlan",
    "StorageFullError",
    "TooLargeError",
    "UnauthorizedError",
    "UnavailableError",
    "WaitTimeoutError",
    "WorkerInfo",
    "local",
]

# Tracebacks then show the public names.
for _name in __all__:
    if _name.endswith("Error"):
        globals()[_name].__module__ = __name__

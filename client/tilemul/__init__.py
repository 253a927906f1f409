"""Store a big matrix once, then multiply against it from any process or machine.

with tilemul.local() as tm:  # or tilemul.Client(url)
    w = tm.put(weights, name="weights")
    y = x @ w
"""

from tilemul._async_client import AsyncClient
from tilemul._client import Client
from tilemul._diagnostics import CacheInfo, ClusterInfo, SidePlan, WorkerInfo
from tilemul._errors import (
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
from tilemul._job import AsyncJob, Job
from tilemul._local import local
from tilemul._matrix import AsyncMatrix, Matrix
from tilemul._plan import Plan
from tilemul._version import VERSION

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

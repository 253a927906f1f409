"""Store a big matrix once, then multiply against it from any process or machine.

with tilemul.embedded() as tm:  # or tilemul.local(), or tilemul.Client(url)
    w = tm.put(weights, name="weights")
    y = x @ w
"""

import importlib
from typing import TYPE_CHECKING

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
from tilemul._contract.version import VERSION

# Each module is loaded when its name is first used, so a worker that needs only the contract loads no client.
_MODULES = {
    "tilemul._contract.reports": ("CacheInfo", "ClusterInfo", "Pruned", "SidePlan", "WorkerInfo"),
    "tilemul._contract.wire.collection_replies": ("Hits", "Rows"),
    "tilemul._display.plan": ("Plan",),
    "tilemul._sdk.async_client": ("AsyncClient",),
    "tilemul._sdk.client": ("Client",),
    "tilemul._sdk.collection": ("AsyncCollection", "Collection", "CollectionInfo"),
    "tilemul._sdk.job": ("AsyncJob", "Job"),
    "tilemul._sdk.local": ("local",),
    "tilemul._sdk.matrix": ("AsyncMatrix", "Matrix"),
    "tilemul._sdk.prepared": ("AsyncPreparedProduct", "PreparedProduct"),
    "tilemul._sdk.embedded": ("Embedded", "embedded", "matmul", "topk"),
}
_EXTRAS = ("langchain", "sklearn")  # public modules that need another package

if TYPE_CHECKING:
    from tilemul._contract.reports import CacheInfo, ClusterInfo, Pruned, SidePlan, WorkerInfo
    from tilemul._contract.wire.collection_replies import Hits, Rows
    from tilemul._display.plan import Plan
    from tilemul._sdk.async_client import AsyncClient
    from tilemul._sdk.client import Client
    from tilemul._sdk.collection import AsyncCollection, Collection, CollectionInfo
    from tilemul._sdk.embedded import Embedded, embedded, matmul, topk
    from tilemul._sdk.job import AsyncJob, Job
    from tilemul._sdk.local import local
    from tilemul._sdk.matrix import AsyncMatrix, Matrix
    from tilemul._sdk.prepared import AsyncPreparedProduct, PreparedProduct
else:

    def __getattr__(name: str) -> object:
        if name in _EXTRAS:
            return importlib.import_module(f"tilemul.{name}")
        for module, names in _MODULES.items():
            if name in names:
                return globals().setdefault(name, getattr(importlib.import_module(module), name))
        raise AttributeError(f"module 'tilemul' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__ = VERSION

__all__ = [
    "AsyncClient",
    "AsyncCollection",
    "AsyncJob",
    "AsyncMatrix",
    "AsyncPreparedProduct",
    "BadFileError",
    "BusyError",
    "CacheInfo",
    "Client",
    "ClusterInfo",
    "Collection",
    "CollectionInfo",
    "ConflictError",
    "ConnectionFailedError",
    "DamagedDataError",
    "DeadlineError",
    "Embedded",
    "Error",
    "ExpiredError",
    "ForbiddenError",
    "Hits",
    "InvalidRequestError",
    "Job",
    "JobCancelledError",
    "Matrix",
    "NotFoundError",
    "Plan",
    "PreparedProduct",
    "Pruned",
    "ResultOverflowError",
    "Rows",
    "ServerError",
    "SidePlan",
    "StorageFullError",
    "TooLargeError",
    "UnauthorizedError",
    "UnavailableError",
    "WaitTimeoutError",
    "WorkerInfo",
    "embedded",
    "local",
    "matmul",
    "topk",
]

# Tracebacks then show the public names.
for _name in __all__:
    if _name.endswith("Error"):
        globals()[_name].__module__ = __name__

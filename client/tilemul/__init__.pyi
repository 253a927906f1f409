from . import langchain as langchain, sklearn as sklearn, torch as torch
from ._contract.errors import (
    BadFileError as BadFileError,
    BusyError as BusyError,
    ConflictError as ConflictError,
    ConnectionFailedError as ConnectionFailedError,
    DamagedDataError as DamagedDataError,
    DeadlineError as DeadlineError,
    Error as Error,
    ExpiredError as ExpiredError,
    ForbiddenError as ForbiddenError,
    InvalidRequestError as InvalidRequestError,
    JobCancelledError as JobCancelledError,
    NotFoundError as NotFoundError,
    ResultOverflowError as ResultOverflowError,
    ServerError as ServerError,
    StorageFullError as StorageFullError,
    TooLargeError as TooLargeError,
    UnauthorizedError as UnauthorizedError,
    UnavailableError as UnavailableError,
    WaitTimeoutError as WaitTimeoutError,
)
from ._contract.hits import Hit as Hit, Hits as Hits
from ._contract.quantized import Quantized as Quantized
from ._contract.quantizing import quantize as quantize
from ._contract.reports import (
    CacheInfo as CacheInfo,
    ClusterInfo as ClusterInfo,
    Pruned as Pruned,
    SidePlan as SidePlan,
    WorkerInfo as WorkerInfo,
)
from ._contract.wire.collection_replies import Rows as Rows
from ._display.plan import Plan as Plan
from ._sdk.async_client import AsyncClient as AsyncClient
from ._sdk.client import Client as Client
from ._sdk.collection import (
    AsyncCollection as AsyncCollection,
    Collection as Collection,
    CollectionInfo as CollectionInfo,
)
from ._sdk.embedded import Embedded as Embedded, embedded as embedded, matmul as matmul, topk as topk
from ._sdk.job import AsyncJob as AsyncJob, Job as Job
from ._sdk.local import local as local
from ._sdk.matrix import AsyncMatrix as AsyncMatrix, Matrix as Matrix
from ._sdk.prepared import AsyncPreparedProduct as AsyncPreparedProduct, PreparedProduct as PreparedProduct

__version__: str

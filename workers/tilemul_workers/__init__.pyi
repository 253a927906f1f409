from ._check.folder import check_folder as check_folder
from ._collections.collection import StoredCollection as StoredCollection
from ._collections.context import COUNTS as COUNTS
from ._collections.filters import (
    parse_filter as parse_filter,
    parse_filter_to_delete as parse_filter_to_delete,
    parse_filter_to_update as parse_filter_to_update,
)
from ._collections.finding import Query as Query
from ._collections.labels import parsed as parsed
from ._collections.reading import (
    StoredRows as StoredRows,
    read_page as read_page,
    read_rows as read_rows,
    to_matrix as to_matrix,
)
from ._collections.searches import is_small as is_small
from ._cuda.engine import GpuEngine as GpuEngine
from ._cuda.start import open_gpu as open_gpu
from ._embedded import EmbeddedLibrary as EmbeddedLibrary
from ._engine.card import Card as Card
from ._engine.device_errors import DeviceError as DeviceError, DeviceFull as DeviceFull
from ._engine.engine import Engine as Engine
from ._engine.kernel_table import GPU_FEATURES as GPU_FEATURES
from ._engine.native import FEATURES as FEATURES, LOAD_FAILURE as LOAD_FAILURE, families as families
from ._engine.tile import Tile as Tile
from ._files.columns import Rows as Rows
from ._files.conversion import convert as convert, typed_operands as typed_operands
from ._files.detect import read_file_rows as read_file_rows, read_matrix as read_matrix
from ._files.json_values import from_json as from_json, with_option_arrays as with_option_arrays
from ._files.reading import Reading as Reading
from ._files.scratch import Scratch as Scratch
from ._files.writing import check_extension as check_extension, write_matrix as write_matrix
from ._library import Library as Library
from ._machine.cores import usable_cores as usable_cores, usable_memory_bytes as usable_memory_bytes
from ._machine.heap import reuse_freed_memory as reuse_freed_memory
from ._machine.huge_pages import HugePages as HugePages
from ._machine.open_files import raise_open_file_limit as raise_open_file_limit
from ._machine.task_thread import TaskThread as TaskThread
from ._operands.mapping import (
    FileMapping as FileMapping,
    check_mappings as check_mappings,
    checked_after as checked_after,
)
from ._operands.operand import Operand as Operand
from ._operands.parts import take_diagonal as take_diagonal, take_rows as take_rows
from ._operands.source import Source as Source
from ._ops.outputs import Result as Result
from ._ops.sink import Sink as Sink
from ._planning.node import Node as Node
from ._product.product import Product as Product
from ._product.request import ProductRequest as ProductRequest
from ._product.signature import product_types as product_types
from ._product.tiled_layouts import Pack as Pack, Unpack as Unpack, move as move, parse_tiling as parse_tiling
from ._product.validate import validate as validate
from ._running.backend import (
    PieceDone as PieceDone,
    Shard as Shard,
    ShardLost as ShardLost,
    TileDone as TileDone,
    WorkerLost as WorkerLost,
    view_of as view_of,
)
from ._running.counters import MEANINGS as MEANINGS
from ._running.piece_runner import PieceRunner as PieceRunner
from ._running.pieces import Piece as Piece
from ._running.run import Run as Run, Span as Span
from ._running.scheduler import Scheduler as Scheduler
from ._storage.storage import Storage as Storage
from ._store.content_files import TENSOR as TENSOR
from ._store.contents import Content as Content
from ._store.disk import Disk as Disk, Draft as Draft
from ._store.folder import Folder as Folder, open_folder as open_folder, stored_names as stored_names
from ._store.journal import Journal as Journal
from ._store.lock import serving_url as serving_url
from ._store.matrices import Matrices as Matrices
from ._store.rows import Writer as Writer
from ._store.schema import (
    LedgerRow as LedgerRow,
    TraceRow as TraceRow,
    request_path as request_path,
    result_path as result_path,
)
from ._store.scratch import DiskScratch as DiskScratch
from ._store.verified import VerifiedFile as VerifiedFile, digest_of_bytes as digest_of_bytes

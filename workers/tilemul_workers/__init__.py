"""The library that stores, searches and multiplies: no HTTP, and no Ray.

These names are all that the service and the SDK may import. Users reach it through `tilemul.embedded`.
Each module is loaded when one of its names is first used, so a Ray worker loads only the engine.
"""

# ruff: noqa: F401
# mypy: implicit-reexport

import importlib
from typing import TYPE_CHECKING

_MODULES = {
    "_collections.collection": "StoredCollection",
    "_collections.context": "COUNTS",
    "_collections.filters": "parse_filter parse_filter_to_delete",
    "_collections.labels": "parsed",
    "_collections.products": "Query",
    "_collections.reading": "StoredRows read_page read_rows to_matrix",
    "_collections.searches": "is_small",
    "_cuda.engine": "GpuEngine",
    "_cuda.start": "open_gpu",
    "_embedded": "EmbeddedLibrary",
    "_engine.card": "Card",
    "_engine.device_errors": "DeviceError DeviceFull",
    "_engine.engine": "Engine",
    "_engine.kernel_table": "GPU_FEATURES",
    "_engine.native": "FEATURES LOAD_FAILURE families",
    "_engine.tile": "Tile",
    "_files": "Scratch check_extension convert from_json read_matrix "
    "typed_operands with_option_arrays write_matrix",
    "_files.parquet_rows": "Batch batches",
    "_library": "Library",
    "_machine.cores": "usable_cores usable_memory_bytes",
    "_machine.heap": "reuse_freed_memory",
    "_machine.huge_pages": "HugePages",
    "_machine.open_files": "raise_open_file_limit",
    "_operands.operand": "Operand",
    "_operands.parts": "take_diagonal take_rows",
    "_ops.outputs": "Result",
    "_planning.node": "Node",
    "_product.product": "Product",
    "_product.request": "ProductRequest",
    "_product.signature": "product_types",
    "_product.tiled_layouts": "Pack Unpack move parse_tiling",
    "_product.validate": "validate",
    "_running.backend": "Shard ShardLost TileDone WorkerLost view_of",
    "_running.counters": "MEANINGS",
    "_running.run": "Run Span",
    "_running.scheduler": "Scheduler",
    "_store.content_files": "TENSOR",
    "_store.contents": "Content",
    "_store.disk": "Disk Draft",
    "_store.folder": "Folder open_folder stored_names",
    "_store.lock": "serving_url",
    "_store.matrices": "Matrices",
    "_store.scratch": "DiskScratch",
    "_store.verified": "VerifiedFile",
}

if TYPE_CHECKING:
    from tilemul_workers._collections.collection import StoredCollection
    from tilemul_workers._collections.context import COUNTS
    from tilemul_workers._collections.filters import parse_filter, parse_filter_to_delete
    from tilemul_workers._collections.labels import parsed
    from tilemul_workers._collections.products import Query
    from tilemul_workers._collections.reading import StoredRows, read_page, read_rows, to_matrix
    from tilemul_workers._collections.searches import is_small
    from tilemul_workers._cuda.engine import GpuEngine
    from tilemul_workers._cuda.start import open_gpu
    from tilemul_workers._embedded import EmbeddedLibrary
    from tilemul_workers._engine.card import Card
    from tilemul_workers._engine.device_errors import DeviceError, DeviceFull
    from tilemul_workers._engine.engine import Engine
    from tilemul_workers._engine.kernel_table import GPU_FEATURES
    from tilemul_workers._engine.native import FEATURES, LOAD_FAILURE, families
    from tilemul_workers._engine.tile import Tile
    from tilemul_workers._files import (
        Scratch,
        check_extension,
        convert,
        from_json,
        read_matrix,
        typed_operands,
        with_option_arrays,
        write_matrix,
    )
    from tilemul_workers._files.parquet_rows import Batch, batches
    from tilemul_workers._library import Library
    from tilemul_workers._machine.cores import usable_cores, usable_memory_bytes
    from tilemul_workers._machine.heap import reuse_freed_memory
    from tilemul_workers._machine.huge_pages import HugePages
    from tilemul_workers._machine.open_files import raise_open_file_limit
    from tilemul_workers._operands.operand import Operand
    from tilemul_workers._operands.parts import take_diagonal, take_rows
    from tilemul_workers._ops.outputs import Result
    from tilemul_workers._planning.node import Node
    from tilemul_workers._product.product import Product
    from tilemul_workers._product.request import ProductRequest
    from tilemul_workers._product.signature import product_types
    from tilemul_workers._product.tiled_layouts import Pack, Unpack, move, parse_tiling
    from tilemul_workers._product.validate import validate
    from tilemul_workers._running.backend import Shard, ShardLost, TileDone, WorkerLost, view_of
    from tilemul_workers._running.counters import MEANINGS
    from tilemul_workers._running.run import Run, Span
    from tilemul_workers._running.scheduler import Scheduler
    from tilemul_workers._store.content_files import TENSOR
    from tilemul_workers._store.contents import Content
    from tilemul_workers._store.disk import Disk, Draft
    from tilemul_workers._store.folder import Folder, open_folder, stored_names
    from tilemul_workers._store.lock import serving_url
    from tilemul_workers._store.matrices import Matrices
    from tilemul_workers._store.scratch import DiskScratch
    from tilemul_workers._store.verified import VerifiedFile
else:

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names.split():
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

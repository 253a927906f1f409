"""The tile functions of pack and unpack, in the order in which they are tried."""

from collections.abc import Collection, Sequence

from tilemul_workers._generator.layouts.copies import copies, fills
from tilemul_workers._generator.layouts.function import TileFunction, block
from tilemul_workers._generator.layouts.gathers import strided_kernels
from tilemul_workers._generator.layouts.transposes import transposes
from tilemul_workers._generator.layouts.vectors import vectors_of


def tile_functions(architecture: str, left_out: Collection[str]) -> list[TileFunction]:
    families = [vectors for vectors in vectors_of(architecture) if vectors.family not in left_out]
    return [
        *fills(),
        *(function for vectors in families for function in transposes(vectors)),
        *(kernel.tile_function() for vectors in families for kernel in strided_kernels(vectors)),
        *copies(families),
    ]


def table_source(functions: Sequence[TileFunction]) -> str:
    table = block("const tm_tile_function tm_tile_functions[] =", map(TileFunction.table_row, functions))
    return "\n\n".join(
        ['#include "layout.h"', *map(TileFunction.definition, functions), "\n".join(table) + ";\n"]
    )

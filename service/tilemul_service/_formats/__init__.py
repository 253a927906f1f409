"""Matrix files as people have them: recognised by content, and written by extension."""

from tilemul_service._formats.conversion import convert, typed_operands
from tilemul_service._formats.detect import read_matrix
from tilemul_service._formats.json_values import from_json
from tilemul_service._formats.reading import Reading
from tilemul_service._formats.scratch import allocator
from tilemul_service._formats.writing import check_extension, write_matrix

__all__ = [
    "Reading",
    "allocator",
    "check_extension",
    "convert",
    "from_json",
    "read_matrix",
    "typed_operands",
    "write_matrix",
]

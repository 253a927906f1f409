"""Matrix files as people have them: recognised by content, and written by extension."""

from tilemul_workers._files.conversion import convert, typed_operands
from tilemul_workers._files.detect import read_matrix
from tilemul_workers._files.json_values import from_json, with_option_arrays
from tilemul_workers._files.scratch import Scratch
from tilemul_workers._files.writing import check_extension, write_matrix

__all__ = [
    "Scratch",
    "check_extension",
    "convert",
    "from_json",
    "read_matrix",
    "typed_operands",
    "with_option_arrays",
    "write_matrix",
]

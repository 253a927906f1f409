"""Writes the sparse kernels: a row's sums stay in registers while its entries pick rows of a panel."""

from tilemul_workers._engine.kernel_table import Kernel
from tilemul_workers._generator.multiply.dense import attribute, lines
from tilemul_workers._generator.multiply.instructions import INSTRUCTIONS, multiply_add

_ROWS = """
{attribute} static void {name}(const tm_sparse_rows *rows) {{
    const {unit} *values = rows->values;
    const int32_t *indices = rows->indices;
    const char *panel = rows->panel;
    const int64_t limit = rows->limit, prefetch_stop = rows->prefetch_stop;
    for (int64_t row = 0; row < rows->rows; row++) {{
        char *sums = rows->sums + row * rows->sums_stride;
        int64_t entry = 0, stop = rows->stops[row];
        const int64_t later_row = tm_min(row + TM_SPARSE_ROWS_AHEAD, rows->rows - 1);
        for (int64_t at = 0; at < rows->run_entries; at += TM_LINE / sizeof *values) {{
            __builtin_prefetch(indices + rows->cursors[later_row] + at);
            __builtin_prefetch(values + rows->cursors[later_row] + at);
        }}
{passes}
        rows->cursors[row] = entry;
    }}
}}
"""

_PASS = """{{
{start}
    if (!rows->first) {{
{resume}
    }}
    for (entry = rows->cursors[row]; entry < stop && indices[entry] < limit; entry++) {{
        if (entry < prefetch_stop) {{
            const char *later = panel + (int64_t)indices[entry + TM_SPARSE_AHEAD / {nearer}] * {row_bytes};
{prefetch}
        }}
        const char *b = panel + (int64_t)indices[entry] * {row_bytes};
{body}
    }}
{finish}
}}"""

_MAX_VECTORS = {16: 8, 32: 16}


def _scalar_add(kernel: Kernel, total: str, b: str) -> str:
    if kernel.instruction == "checked":
        return f"{total} = tm_checked_add({total}, (tm_int128)a * {b});"
    return f"{total} = __builtin_fma{'f' if kernel.instruction == 'f32' else ''}(a, {b}, {total});"


def sparse_function(kernel: Kernel, name: str, width: int) -> str:
    if kernel.instruction == "checked":
        unit, unit_bytes, sum_type, sum_bytes, lanes = "int64_t", 8, "tm_int128", 16, 1
    else:
        instruction = INSTRUCTIONS[kernel.instruction]
        unit, unit_bytes, sum_bytes = instruction.unit, instruction.unit_bytes, instruction.unit_bytes
        lanes = kernel.target.vector_bytes // unit_bytes
        sum_type, lanes = (instruction.vector, lanes) if width >= lanes else (unit, 1)
    operand = sum_type if lanes > 1 else unit
    passes, step = [], lanes * _MAX_VECTORS[kernel.target.registers]
    for first in range(0, width, step):
        columns = range(first, min(width, first + step), lanes)
        slots = {column: f"*({sum_type} *)(sums + {column * sum_bytes})" for column in columns}
        body = [f"{operand} a = values[entry] - ({operand}){{0}};"]
        for column in columns:
            body.append(f"{operand} b{column} = *(const {operand} *)(b + {column * unit_bytes});")
            total, b = f"s{column}", f"b{column}"
            body.append(multiply_add(kernel, total, "a", b) if lanes > 1 else _scalar_add(kernel, total, b))
        offsets = range(first * unit_bytes, columns.stop * unit_bytes, 64)
        passes.append(
            _PASS.format(
                start=lines([f"{sum_type} s{column} = {{0}};" for column in columns], 1),
                resume=lines([f"s{column} = {slot};" for column, slot in slots.items()], 2),
                row_bytes=width * unit_bytes,
                nearer=2 if width * unit_bytes > 128 else 1,
                prefetch=lines([f"__builtin_prefetch(later + {offset});" for offset in offsets], 3),
                body=lines(body, 2),
                finish=lines([f"{slot} = s{column};" for column, slot in slots.items()], 1),
            )
        )
    return _ROWS.format(attribute=attribute(kernel), name=name, unit=unit, passes=lines(passes, 2))

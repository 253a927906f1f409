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

# Against one vector, a row is one chain, whose every step waits for the one before. So long rows go four at
# a time. Short ones overlap by themselves.
_VECTOR_ROWS = """
{attribute} static void {name}(const tm_sparse_rows *rows) {{
    const {unit} *values = rows->values, *vector = (const {unit} *)rows->panel;
    const int32_t *indices = rows->indices;
    const int64_t *edges = rows->stops - 1, count = rows->rows, prefetch_stop = rows->prefetch_stop;
    {sum_type} *sums = ({sum_type} *)rows->sums;
    for (int64_t row = 0; row < count; row += 4) {{
        int64_t height = tm_min(4, count - row), common = 0;
        {sum_type} begun[4] = {{0}};
        if (height == 4 && edges[row + 4] - edges[row] >= 4 * TM_SPARSE_LONG_ROW) {{
            const int64_t *at = edges + row;
            common = tm_min(tm_min(at[1] - at[0], at[2] - at[1]), tm_min(at[3] - at[2], at[4] - at[3]));
            {sum_type} s0 = 0, s1 = 0, s2 = 0, s3 = 0;
            for (int64_t step = 0; step < common; step++) {{
{together}
            }}
            begun[0] = s0, begun[1] = s1, begun[2] = s2, begun[3] = s3;
        }}
        for (int64_t own = 0; own < height; own++) {{
            {sum_type} s = begun[own];
            for (int64_t entry = edges[row + own] + common; entry < edges[row + own + 1]; entry++) {{
                if (entry < prefetch_stop) __builtin_prefetch(vector + indices[entry + TM_SPARSE_AHEAD]);
                {alone}
            }}
            sums[row + own] = s;
        }}
    }}
}}
"""

_MAX_VECTORS = {16: 8, 32: 16}


def _scalar_add(kernel: Kernel, total: str, b: str) -> str:
    if kernel.instruction == "checked":
        return f"{total} = tm_checked_add({total}, (tm_int128)a * {b});"
    return f"{total} = __builtin_fma{'f' if kernel.instruction == 'f32' else ''}(a, {b}, {total});"


def _vector_function(kernel: Kernel, name: str, unit: str, sum_type: str) -> str:
    def step(total: str, entry: str) -> str:
        return f"{{ {unit} a = values[{entry}]; {_scalar_add(kernel, total, f'vector[indices[{entry}]]')} }}"

    return _VECTOR_ROWS.format(
        attribute=attribute(kernel),
        name=name,
        unit=unit,
        sum_type=sum_type,
        together=lines([step(f"s{row}", f"at[{row}] + step") for row in range(4)], 4),
        alone=step("s", "entry"),
    )


def sparse_function(kernel: Kernel, name: str, width: int) -> str:
    if kernel.instruction == "checked":
        unit, unit_bytes, sum_type, sum_bytes, lanes = "int64_t", 8, "tm_int128", 16, 1
    else:
        instruction = INSTRUCTIONS[kernel.instruction]
        unit, unit_bytes, sum_bytes = instruction.unit, instruction.unit_bytes, instruction.unit_bytes
        lanes = kernel.target.vector_bytes // unit_bytes
        sum_type, lanes = (instruction.vector, lanes) if width >= lanes else (unit, 1)
    if width == 1:
        return _vector_function(kernel, name, unit, sum_type)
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

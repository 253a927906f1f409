"""Writes the register tiles of dense products. A function's name is its specification."""

import dataclasses
import functools
from textwrap import indent

from tilemul_workers._engine.kernel_table import Kernel
from tilemul_workers._engine.schemes import PANELS, RUN_DEPTH, Panel, Scheme
from tilemul_workers._generator.multiply.instructions import INSTRUCTIONS, multiply_add, widenings
from tilemul_workers._generator.multiply.windows import Accumulate, loop, window_loops

DIRECT_ROWS = 4
"""Up to this many rows widen a narrower packed type in registers. More share a widened panel."""

_HARDWARE_STREAMS = 4  # so many panels are better left to the hardware to prefetch
_FIRST_LEVEL_BYTES = 32 << 10
_SHARED_STEPS, _NEAR_BYTES = 4, 256  # empirical, on a Skylake

_SCRATCH_PANELS = {"int16": Panel(2, 16, 2, 0), "uint8": Panel(1, 16, 4, 0)}  # what int8 is widened into

_TILE = """
{attribute} static void {name}(const tm_tile *tile) {{
    const char *a = tile->narrow, *b = tile->wide, *ahead = tile->ahead, *later = tile->sums;
    const int64_t panel_bytes = tile->panel_bytes, ahead_step = tile->ahead_step;
    const int64_t stream_bytes = tile->stream_bytes, spacing = tile->spacing;
    (void)panel_bytes, (void)stream_bytes, (void)spacing;
{start}
    int64_t steps = tile->steps;
{loops}
    const char *prior = tile->prior;
    char *sums = tile->sums;
    const int64_t prior_stride = tile->prior_stride, sums_stride = tile->sums_stride;
{finish}
}}
"""

_WIDEN = """
{attribute} static void {name}(char *to, const char *b, int64_t steps, const char *zero) {{
    const int64_t panel_bytes = steps * {to_step};
    (void)panel_bytes;
    for (; steps > 0; steps--, b += {b_step}, to += {to_step}) {{
{body}
    }}
}}
"""

CHECKED_TILES = """
static void checked_1x8(const tm_tile *tile) {
    const int64_t *a = (const int64_t *)tile->narrow, *b = (const int64_t *)tile->wide;
    for (int column = 0; column < 8; column++) {
        tm_int128 sum = ((const tm_int128 *)tile->prior)[column];
        for (int64_t step = 0; step < tile->steps; step++)
            sum = tm_checked_add(sum, (tm_int128)a[step] * b[8 * step + column]);
        ((tm_int128 *)tile->sums)[column] = sum;
    }
}
static const tm_tiles checked_tiles = {1, 8, 1, {checked_1x8}, {checked_1x8}, {1}};
"""


def attribute(kernel: Kernel) -> str:
    return f"TM_FOR_{kernel.feature.upper()}"


def lines(statements: list[str], depth: int) -> str:
    return indent("\n".join(statements), "    " * depth)


def needs_widening(kernel: Kernel) -> bool:
    return kernel.scheme.wide != INSTRUCTIONS[kernel.instruction].wide


def _opaque(pointer: str) -> str:
    """Keeps the compiler from working out many addresses beforehand, which it would have to spill."""
    return f'__asm__("" : "+r"({pointer}));'


def _panel(kernel: Kernel) -> Panel:
    return (PANELS | _SCRATCH_PANELS)[kernel.scheme.wide]


def _lanes(kernel: Kernel) -> int:
    return kernel.target.vector_bytes // INSTRUCTIONS[kernel.instruction].unit_bytes


def _sum_offset(kernel: Kernel, column: int) -> str:
    index, line = divmod(column, _panel(kernel).lines)
    return f"{index} * spacing + " * bool(index) + str(line * INSTRUCTIONS[kernel.instruction].unit_bytes)


def _wide_vectors(kernel: Kernel, column: int, zero: str) -> list[str]:
    panel, instruction = _panel(kernel), INSTRUCTIONS[kernel.instruction]
    index, line = divmod(column, panel.lines)
    offset = line * panel.step_depth * panel.element_bytes
    at = f"b + {index} * panel_bytes + {offset}" if index else f"b + {offset}"
    return widenings(kernel, at, f"*(const {instruction.vector} *)({zero} + {_sum_offset(kernel, column)})")


def _in_place(kernel: Kernel, total: str, a: str, b: str) -> str:
    """A multiply-add that keeps its sum in one register. Left alone, GCC shuffles and spills a full tile."""
    if kernel.target.family == "avx2" and kernel.instruction in ("f32", "f64"):
        instruction = "vfmadd231ps" if kernel.instruction == "f32" else "vfmadd231pd"
        return f'__asm__ volatile("{instruction} %2, %1, %0" : "+x"({total}) : "x"({a}), "x"({b}));'
    if kernel.target.family == "avx2" and kernel.instruction.endswith("_differences"):
        plain = dataclasses.replace(kernel, instruction=kernel.instruction.removesuffix("_differences"))
        return f"{{ __typeof__({total}) d = {a} - {b}; {_in_place(plain, total, 'd', 'd')} }}"
    if kernel.target.family == "avx2" and kernel.instruction == "u8_pairs":
        return f"TM_ADD_BYTE_PAIRS({total}, {a}, {b});"
    spills = kernel.target.family == "avx2" or kernel.instruction in ("s16_pairs", "u8_pairs")
    return multiply_add(kernel, total, a, b) + (f" TM_PIN({total});" if spills else "")


def _unit(kernel: Kernel, rows: int, columns: range, part: int, accumulate: Accumulate) -> list[str]:
    """One unit of depth. The side with fewer vectors is held in registers while the other streams by."""
    instruction = INSTRUCTIONS[kernel.instruction]
    operand = "i32v" if instruction.unit == "int32_t" else instruction.vector
    stride = f"TM_NARROW_STRIDE({instruction.unit_bytes})"
    narrow = [
        f"{operand} a{row} = ((const {instruction.unit} *)(a + {row} * {stride}))[{part}] - ({operand}){{0}};"
        for row in range(rows)
    ]
    wide = [
        f"{operand} b{column} = {_wide_vectors(kernel, column, 'tile->zero')[part]};" for column in columns
    ]
    adds = [
        [accumulate(f"s{row}_{column}", f"a{row}", f"b{column}") for column in columns] for row in range(rows)
    ]
    if len(wide) <= len(narrow):
        return wide + [line for load, row in zip(narrow, adds, strict=True) for line in (load, *row)]
    by_column = zip(wide, zip(*adds, strict=True), strict=True)
    return narrow + [line for load, column in by_column for line in (load, *column)]


def _step(
    kernel: Kernel, rows: int, columns: range, accumulate: Accumulate, number: int, *, shared: bool = False
) -> list[str]:
    """One step of the packed side, which may hold several units. See `_shared_loop` for `shared`."""
    instruction, panel = INSTRUCTIONS[kernel.instruction], _panel(kernel)
    parts, panels = panel.step_depth // instruction.depth, columns.stop // panel.lines
    streams = [number % 2] if panels == 1 else range(panels if panels < _HARDWARE_STREAMS else 0)
    body = [f"__builtin_prefetch(ahead + {stream} * stream_bytes, 0, 2);" for stream in streams]
    if shared:
        body = body[number::_SHARED_STEPS]
        body += [f"__builtin_prefetch(b + {index} * panel_bytes + {_NEAR_BYTES});" for index in streams]
    for part in range(parts):
        body += ["{", lines(_unit(kernel, rows, columns, part, accumulate), 1), "}"]
    b_step = panel.lines * panel.step_depth * panel.element_bytes
    body.append(f"a += {parts * instruction.unit_bytes}, b += {b_step}, ahead += ahead_step;")
    return body + [_opaque("ahead")] * bool(streams)


def _shared_loop(kernel: Kernel, rows: int, columns: range, accumulate: Accumulate) -> str:
    """For a strip that many tiles share, but that is too large to stay in the first-level cache.

    Each tile has little of the next strip to prefetch, and spends those slots on fetching this one nearer.
    """
    steps = [_step(kernel, rows, columns, accumulate, number, shared=True) for number in range(_SHARED_STEPS)]
    body = [line for step in steps for line in step]
    return f"if (ahead_step <= TM_LINE / {_SHARED_STEPS}) {loop(_SHARED_STEPS, body)}"


def _tile(kernel: Kernel, name: str, rows: int, panels: int) -> str:
    instruction, panel = INSTRUCTIONS[kernel.instruction], _panel(kernel)
    columns, vector = range(0, panels * panel.lines, _lanes(kernel)), instruction.vector
    places = [f"s{row}_{column}" for row in range(rows) for column in columns]
    offsets = {column: _sum_offset(kernel, column) for column in columns}
    step, windowed = functools.partial(_step, kernel, rows, columns), kernel.instruction == "byte_windows"
    start = [f"{'volatile ' * windowed}{vector} {total} = {{0}};" for total in places]
    line_starts = [offsets[column] for column in columns if column * instruction.unit_bytes % 64 == 0]
    for _ in range(rows):
        start += [f"__builtin_prefetch(later + {offset}, 1);" for offset in line_starts]
        start += ["later += tile->sums_stride;", _opaque("later")]
    if windowed:
        loops = window_loops(kernel.target.family, places, step)
    else:
        is_short = panel.step_depth == instruction.depth and 2 * rows > kernel.rows and 8 <= len(places) <= 12
        counts = [4, 1] if is_short else [2, 1] if panels == 1 else [1]
        add = functools.partial(_in_place, kernel)
        loops = [
            loop(count, [line for number in range(count) for line in step(add, number)]) for count in counts
        ]
        if (
            not needs_widening(kernel)
            and 2 * rows > kernel.rows
            and panels * RUN_DEPTH * 64 > _FIRST_LEVEL_BYTES
        ):
            loops.insert(0, _shared_loop(kernel, rows, columns, add))
    finish = []
    for row in range(rows):
        finish += [
            f"*({vector} *)(sums + {offset}) = *(const {vector} *)(prior + {offset}) + s{row}_{column};"
            for column, offset in offsets.items()
        ]
        finish += ["sums += sums_stride, prior += prior_stride;", _opaque("sums"), _opaque("prior")]
    parts = {"start": start, "loops": loops, "finish": finish}
    return _TILE.format(
        attribute=attribute(kernel), name=name, **{key: lines(part, 1) for key, part in parts.items()}
    )


def _tile_set(kernel: Kernel, name: str, strips: tuple[int, ...]) -> str:
    panel = _panel(kernel)
    shapes = sorted({(rows, count) for rows, panels in enumerate(strips, 1) for count in (1, panels)})
    names = {(rows, panels): f"{name}_{rows}x{panels * panel.lines}" for rows, panels in shapes}
    single = ", ".join(names[rows, 1] for rows in range(1, len(strips) + 1))
    wide = ", ".join(names[shape] for shape in enumerate(strips, 1))
    widths = ", ".join(map(str, strips))
    table = f"{len(strips)}, {panel.lines}, {panel.step_depth}, {{{single}}}, {{{wide}}}, {{{widths}}}"
    functions = "".join(_tile(kernel, function, *shape) for shape, function in names.items())
    return f"{functions}\nstatic const tm_tiles {name}_tiles = {{{table}}};\n"


def _fitting(kernel: Kernel, strips: tuple[int, ...], spare_registers: int) -> tuple[int, ...]:
    """The target's strips, narrowed until a tile's sums leave some registers free."""
    room = (kernel.target.registers - spare_registers) * _lanes(kernel) // _panel(kernel).lines
    return tuple(max(1, min(panels, room // rows)) for rows, panels in enumerate(strips, 1))


def instruction_tiles(kernel: Kernel) -> str:
    """The tiles that read the instruction's own type. Every scheme built on it shares them."""
    instruction = INSTRUCTIONS[kernel.instruction]
    plain = dataclasses.replace(kernel, scheme=Scheme("", "dense", "", instruction.wide, kernel.scheme.sums))
    spare = 4 if instruction.vector != "i32v" else 6
    return _tile_set(
        plain, f"{kernel.feature}_{kernel.instruction}", _fitting(plain, kernel.target.strip_panels, spare)
    )


def widening_code(kernel: Kernel) -> str:
    """The tiles that widen in registers, and the function that widens a panel into scratch."""
    instruction, panel = INSTRUCTIONS[kernel.instruction], _panel(kernel)
    vectors = panel.lines // _lanes(kernel)
    rows = max(1, min(DIRECT_ROWS, kernel.rows, (kernel.target.registers - 6) // vectors))
    stores = [
        f"*({instruction.vector} *)(to + {offset // 64} * panel_bytes + {64 * part + offset % 64}) = {value};"
        for column in range(0, panel.lines, _lanes(kernel))
        for offset in [column * instruction.unit_bytes]
        for part, value in enumerate(_wide_vectors(kernel, column, "zero"))
    ]
    widen = _WIDEN.format(
        attribute=attribute(kernel),
        name=f"{kernel.name}_widen",
        b_step=panel.lines * panel.step_depth * panel.element_bytes,
        to_step=64 * panel.step_depth // instruction.depth,
        body=lines(stores, 2),
    )
    strips = _fitting(kernel, kernel.target.strip_panels[:rows], kernel.target.registers // 2)
    return _tile_set(kernel, f"{kernel.name}_direct", strips) + widen

"""Writes the kernels of quantized weights. They are plain C over vectors, included once for each family."""

from tilemul_workers._engine.kernel_table import Kernel
from tilemul_workers._generator.multiply.dense import attribute
from tilemul_workers._generator.multiply.instructions import INSTRUCTIONS, float16_load, on_x86

_SHORT_DOT = on_x86("(i32v)((i16v){sum} + (i16v)MM_maddubs_epi16((__mi){a}, (__mi){b}))")
_WIDEN = on_x86("(i32v)MM_madd_epi16((__mi)(sums), MM_set1_epi16(1))")
_OPERANDS = {"sum": "(sum)", "a": "(a)", "b": "(b)"}
_BITS = (4, 8)


def table_name(kernel: Kernel) -> str | None:
    """The C name of the tiles by which this kernel reads quantized weights, if it does."""
    if kernel.scheme.kind == "groups":
        return f"tm_{kernel.feature}_groups_of_bytes"
    return f"tm_{kernel.target.family}_groups_of_floats" if kernel.scheme.reads_groups else None


def _byte_macros(kernel: Kernel) -> dict[str, object]:
    family = kernel.target.family
    is_short = kernel.instruction == "nibble_pairs"
    dot = (_SHORT_DOT if is_short else INSTRUCTIONS[kernel.instruction].formulas)[family]
    macros: dict[str, object] = {
        "DOT(sum, a, b)": dot.format(**_OPERANDS),
        "FLIP": 128 * (kernel.instruction == "s8_quads"),
    }
    return macros | ({"WIDEN(sums)": _WIDEN[family]} if is_short else {})


def tiles(kernel: Kernel) -> str:
    """The table that `table_name` names, with its functions."""
    target, takes_bytes = kernel.target, kernel.scheme.kind == "groups"
    macros = (_byte_macros(kernel) if takes_bytes else {}) | {
        "TARGET": attribute(kernel),
        "PIN(sum)": "TM_PIN(sum)" if target.architecture == "x86_64" else "",
        "LANES": target.vector_bytes // 4,
        "HALVES(at)": float16_load(target.family, "f32v", "at"),
        "FMA(sum, a, b)": INSTRUCTIONS["f32"].formulas[target.family].format(**_OPERANDS),
    }
    lines = ["#undef TARGET", *(f"#define {name} {text}" for name, text in macros.items())]
    lines.append(f'#include "groups_of_{"bytes" if takes_bytes else "floats"}.inc"')
    heights = range(1, target.group_rows + 1)
    lines += [
        f"TARGET static void tile_{bits}_{rows}(const tm_group_tile *t) {{ group_tile({bits}, {rows}, t); }}"
        for bits in _BITS
        for rows in (heights if takes_bytes else (0, *heights))
    ]
    by_height = ", ".join("{" + ", ".join(f"tile_{bits}_{rows}" for rows in heights) + "}" for bits in _BITS)
    last = ".quantize = quantize" if takes_bytes else ".dequantize = {tile_4_0, tile_8_0}"
    lines.append(f"const tm_group_tiles {table_name(kernel)} = {{{len(heights)}, {{{by_height}}}, {last}}};")
    return "\n".join(lines) + "\n"

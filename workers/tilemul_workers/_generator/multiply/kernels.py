"""Turns the kernel table into C files, one for each family and instruction, to compile side by side."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from tilemul_workers._engine.kernel_table import KERNELS, MATRIX_UNITS, Kernel
from tilemul_workers._engine.schemes import PANELS, RUN_DEPTH, SPARSE_PANEL_LINES
from tilemul_workers._generator.multiply import dense, groups
from tilemul_workers._generator.multiply.instructions import INSTRUCTIONS
from tilemul_workers._generator.multiply.postings import METHODS, postings_function
from tilemul_workers._generator.multiply.sparse import sparse_function

_HEADER = """/* Generated from the kernel table. */
#define TARGET TM_FOR_{family_upper}
#include "prepare.inc"

#define VECTOR(type, bytes) type __attribute__((vector_size(bytes), aligned(1)))
typedef VECTOR(float, {size}) f32v;
typedef VECTOR(double, {size}) f64v;
typedef VECTOR(int32_t, {size}) i32v;
typedef VECTOR(uint32_t, {size}) u32v;
typedef VECTOR(int16_t, {size}) i16v;
typedef VECTOR(uint16_t, {size}) u16v;
typedef VECTOR(float, {size} / 2) f32h;
typedef VECTOR(int32_t, {size} / 2) i32h;
typedef VECTOR(uint32_t, {size} / 2) u32h;
typedef VECTOR(int16_t, {size} / 2) i16h;

extern const tm_loops tm_{family}_loops;
"""

_LOOPS = """/* Generated from the kernel table. */
#define TARGET TM_FOR_{family_upper}
#define FOR_{family_upper}
#define LOOPS tm_{family}_loops
#include "loops.inc"
"""


_MATRIX = """/* Generated from the kernel table. */
#define NAME tm_{feature}_run
#define MULTIPLY {unit.multiply}
#include "{unit.source}"
"""


def matrix_source(feature: str) -> str:
    return _MATRIX.format(feature=feature, unit=MATRIX_UNITS[feature])


def _tiles_name(kernel: Kernel) -> str:
    """The name of the file and of the register tiles that a kernel shares with others."""
    unit = MATRIX_UNITS.get(kernel.feature)
    return f"{unit.base if unit else kernel.feature}_{kernel.instruction}"


def _unwidened(kernel: Kernel) -> Kernel | None:
    """The partner of a kernel that widens bytes. It is exact only with the driver's help, so in no table."""
    if kernel.instruction != "s16_pairs":
        return None
    return replace(kernel, scheme=replace(kernel.scheme, name="unwidened"), instruction="u8_pairs")


def _fields(kernel: Kernel) -> dict[str, object]:
    panel, scheme = PANELS[kernel.scheme.wide], kernel.scheme
    fields: dict[str, object] = {
        "name": f'"{kernel.name}"',
        "loops": f"&tm_{kernel.target.family}_loops",
        "sums_type": f"TM_{scheme.sums.upper()}",
        "element_bytes": panel.element_bytes,
    }
    if table := groups.table_name(kernel):
        fields["groups"] = f"&{table}"
    if scheme.kind == "groups":
        return fields | {"prepare": "prepare_floats", "step_depth": 1}
    if scheme.kind in METHODS:
        _, field = METHODS[scheme.kind]
        return fields | {field: f"{kernel.name}_{field}"}
    if scheme.kind == "sparse":
        return fields | {"sparse": "{" + ", ".join(f"{kernel.name}_{n}" for n in SPARSE_PANEL_LINES) + "}"}
    fields["wide_type"] = f"TM_{scheme.wide.upper()}"
    fields |= {"slab_depth": panel.slab_depth, "panel_lines": panel.lines, "step_depth": panel.step_depth}
    if kernel.instruction == "checked":
        return fields | {
            "unit_bytes": 8,
            "run_depth": RUN_DEPTH,
            "prepare": "prepare_unchanged",
            "tiles": "&checked_tiles",
        }
    instruction = INSTRUCTIONS[kernel.instruction]
    fields |= {"unit_bytes": instruction.unit_bytes, "run_depth": RUN_DEPTH * instruction.depth}
    fields |= {"prepare": instruction.prepare, "tiles": f"&{_tiles_name(kernel)}_tiles"}
    if kernel.feature in MATRIX_UNITS:
        fields["matrix"] = f"tm_{kernel.feature}_run"
    if dense.needs_widening(kernel):
        fields |= {"direct": f"&{kernel.name}_direct_tiles", "widen": f"{kernel.name}_widen"}
    if quicker := _unwidened(kernel):
        fields["unwidened"] = f"&tm_{quicker.name}"
    return fields


def file_header(kernel: Kernel) -> str:
    """What a file with this kernel starts with."""
    family = kernel.target.family
    return _HEADER.format(family=family, family_upper=family.upper(), size=kernel.target.vector_bytes)


def _definition(kernel: Kernel) -> str:
    fields = "".join(f"    .{name} = {value},\n" for name, value in _fields(kernel).items())
    declaration = f"extern const tm_group_tiles {table};" if (table := groups.table_name(kernel)) else ""
    if kernel.feature in MATRIX_UNITS:
        declaration += f"void tm_{kernel.feature}_run(const tm_matrix_run *);"
    return f"{declaration}\nconst tm_kernel tm_{kernel.name} = {{\n{fields}}};\n"


def _file(kernels: list[Kernel]) -> str:
    """The kernels of one feature and instruction."""
    first = next(kernel for kernel in kernels if kernel.feature not in MATRIX_UNITS)
    parts = [file_header(first)]
    parts.append(dense.CHECKED_TILES if first.instruction == "checked" else dense.instruction_tiles(first))
    for kernel in kernels:
        if kernel.scheme.kind == "sparse":
            parts += [
                sparse_function(kernel, f"{kernel.name}_{width}", width) for width in SPARSE_PANEL_LINES
            ]
        elif kernel.scheme.kind in METHODS:
            parts.append(postings_function(kernel))
        elif kernel.instruction != "checked" and dense.needs_widening(kernel):
            parts.append(dense.widening_code(kernel))
        if quicker := _unwidened(kernel):
            parts.append(f"\nextern const tm_kernel tm_{quicker.name};\n")
        parts.append(_definition(kernel))
    return "".join(parts)


def compiled_kernels(architecture: str) -> list[Kernel]:
    """The rows of the table that are C on this kind of machine."""
    return [
        kernel
        for kernel in KERNELS
        if kernel.target.family != "numpy" and kernel.target.architecture in (None, architecture)
    ]


def kernel_sources(architecture: str, left_out: Collection[str]) -> dict[str, str]:
    """File name to text, without the kernels of the features in `left_out`."""
    left_out = {*left_out, *(name for name, unit in MATRIX_UNITS.items() if unit.base in left_out)}
    kernels = [kernel for kernel in compiled_kernels(architecture) if kernel.feature not in left_out]
    by_file = defaultdict(list)
    for kernel in [*kernels, *filter(None, map(_unwidened, kernels))]:
        if kernel.scheme.kind != "groups":
            by_file[f"{_tiles_name(kernel)}.c"].append(kernel)
    sources = {
        f"{family}_loops.c": _LOOPS.format(family=family, family_upper=family.upper())
        for family in dict.fromkeys(kernel.target.family for kernel in kernels)
    }
    sources |= {name: _file(members) for name, members in by_file.items()}
    sources |= {f"{k.feature}.c": matrix_source(k.feature) for k in kernels if k.feature in MATRIX_UNITS}
    for table, kernel in {groups.table_name(kernel): kernel for kernel in kernels}.items():
        if table:
            own = _definition(kernel) if kernel.scheme.kind == "groups" else ""
            sources[f"{table}.c"] = file_header(kernel) + groups.tiles(kernel) + own
    declarations = "".join(f"extern const tm_kernel tm_{kernel.name};\n" for kernel in kernels)
    entries = "".join(f"    &tm_{kernel.name},\n" for kernel in kernels)
    table = f"const tm_kernel *const tm_kernels[] = {{\n{entries}    NULL,\n}};\n"
    return sources | {"kernel_table.c": f'#include "engine.h"\n\n{declarations}\n{table}'}

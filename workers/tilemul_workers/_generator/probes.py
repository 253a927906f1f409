"""A tiny C file for each instruction set, which compiles only if the toolchain knows that set's instructions.

GCC 10 and binutils 2.35, for example, know all but AVX-VNNI.
"""

from tilemul_workers._engine.kernel_table import MATRIX_UNITS
from tilemul_workers._generator.multiply.instructions import INSTRUCTIONS, multiply_add
from tilemul_workers._generator.multiply.kernels import compiled_kernels, file_header, matrix_source


def probe_sources(architecture: str) -> dict[str, str]:
    """Feature to text. Portable C needs no probe."""
    sources: dict[str, str] = {}
    kernels = {(kernel.feature, kernel.instruction): kernel for kernel in compiled_kernels(architecture)}
    for (feature, name), kernel in kernels.items():
        instruction = INSTRUCTIONS.get(name)
        if feature in MATRIX_UNITS:
            sources[feature] = matrix_source(feature)
        elif kernel.target.architecture and instruction and kernel.target.family in instruction.formulas:
            units = "i32v" if instruction.unit == "int32_t" else instruction.vector
            head = f"void probe_{name}({instruction.vector} *sum, {units} *a, {units} *b)"
            body = multiply_add(kernel, "sum[0]", "a[0]", "b[0]")
            sources.setdefault(feature, file_header(kernel))
            sources[feature] += f"TM_FOR_{feature.upper()} {head} {{ {body} }}\n"
    return sources

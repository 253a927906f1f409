"""Prints a gather or scatter kernel's IR after each pass, and then its C.

python tools/layout_stages.py gather_u32_4x4_portable
"""

import argparse
from textwrap import indent

from tilemul_workers._generator.layouts.gathers import strided_kernels
from tilemul_workers._generator.layouts.ir.nodes import Access, Let, Loop, Program, Statement
from tilemul_workers._generator.layouts.ir.passes import PASSES, index_vectors, stages
from tilemul_workers._generator.layouts.ir.text import expression_text
from tilemul_workers._generator.layouts.vectors import vectors_of


def program_text(program: Program) -> str:
    return "\n".join(map(_statement_text, program))


def _statement_text(statement: Statement) -> str:
    match statement:
        case Let(name, value):
            return f"{name} = {expression_text(value)}"
        case Access(scatters, packed, base, offsets):
            vector = f"vector({expression_text(packed)})"
            elements = f"elements({expression_text(base)}, {expression_text(offsets)})"
            return f"scatter {vector} -> {elements}" if scatters else f"gather {elements} -> {vector}"
        case Loop(name, stop, step, body):
            return f"for {name} in range(0, {stop}, {step}):\n{indent(program_text(body), '    ')}"


def main() -> None:
    families = [*vectors_of("x86_64"), *vectors_of("aarch64")]
    kernels = {kernel.name: kernel for vectors in families for kernel in strided_kernels(vectors)}
    parser = argparse.ArgumentParser(description="Print a kernel's IR after each pass, and then its C.")
    parser.add_argument("kernel", nargs="?", choices=kernels, metavar="KERNEL", help="leave out to list them")
    parser.add_argument("--without", action="append", default=[], choices=PASSES, help="a pass to skip")
    arguments = parser.parse_args()
    if not arguments.kernel:
        print("\n".join(kernels))
        return
    kernel = kernels[arguments.kernel]
    for title, program in stages(kernel.program(), arguments.without):
        total, in_loops = index_vectors(program)
        print(f"== {title} (index vectors: {total}, in loops: {in_loops})\n{program_text(program)}\n")
    print(f"== C\n{kernel.tile_function(arguments.without).definition()}")


if __name__ == "__main__":
    main()

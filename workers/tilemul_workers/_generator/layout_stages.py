"""Prints a gather or scatter kernel's IR after each pass, and then its C.

python -m tilemul_workers._generator.layout_stages gather_u64_4x8_avx512
"""

import argparse

from tilemul_workers._generator.layouts.gathers import strided_kernels
from tilemul_workers._generator.layouts.ir.passes import PASSES, index_vectors, stages
from tilemul_workers._generator.layouts.ir.text import program_text
from tilemul_workers._generator.layouts.vectors import vectors_of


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

"""Every generated C file of one build."""

from collections.abc import Collection

from tilemul_workers._generator.layouts.table import layout_sources
from tilemul_workers._generator.multiply.kernels import kernel_sources


def generated_sources(architecture: str, left_out: Collection[str]) -> dict[str, str]:
    """File name to text, for `x86_64`, `aarch64`, or any other machine, which gets portable C alone.

    Nothing in them uses the instruction sets in `left_out`.
    """
    return kernel_sources(architecture, left_out) | layout_sources(architecture, left_out)

"""Every generated C file of one build."""

from tilemul_workers._generator.layouts.table import layout_sources
from tilemul_workers._generator.multiply.kernels import kernel_sources


def generated_sources(architecture: str) -> dict[str, str]:
    """File name to text, for `x86_64`, `aarch64`, or any other machine, which gets portable C alone."""
    return kernel_sources(architecture) | layout_sources(architecture)
